"""Joins what ZeRO's data-parallel ranks saved into the model and the optimizer state of a single process."""

from msgspec import Struct, field

from tfdebug.loaders import limits
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.formats.distributed.partitions import ParameterGroup, PartitionError
from tfdebug.loaders.formats.distributed.ranks import EXTRA_STATE
from tfdebug.loaders.tensors.decoded import Decode, decoded_tensor
from tfdebug.loaders.tensors.nested import Tree
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import DAMAGED, Shape, Tensor, checked_shape

MASTER_KEYS = ("single_partition_of_fp32_groups", "fp32_flat_groups")
"""The keys of the fp32 master weights: in stages 1 and 2, and in stage 3."""

_MOMENTS = ("exp_avg", "exp_avg_sq")
_ELASTIC_STEP = "base_optimizer_state_step"
_LAYOUT_KEYS = ("param_shapes", "frozen_param_shapes", "frozen_param_fragments")


class ZeroCheckpoint(Struct):
    """The contents of the files that are present, by rank.

    On an unexpected layout, its methods raise whatever the failed lookup raises.
    """

    models: dict[int, Tree]
    """The model state of each rank. Stages 1 and 2 have only rank 0's."""
    optimizers: dict[int, Tree]
    ranks: int
    is_stage_3: bool
    path: str
    """The path of the first of `models`."""
    unreadable: str | None = None
    """Why the partitions hold no values, if so."""
    partition_errors: list[str] = field(default_factory=list)
    """A sentence for each group whose partitions did not add up."""

    def tree(self) -> dict[str, Tree]:
        """Returns the model file's tree, with the master weights as `state_dict` and a torch-style `optimizer`."""
        model = self._model
        groups = self._groups()
        masters: dict[str, Tensor] = {}
        master_key = MASTER_KEYS[1] if self.is_stage_3 else MASTER_KEYS[0]
        for index, group in enumerate(groups):
            partitions = {rank: state[master_key] for rank, state in self.optimizers.items()}
            if any(len(each) != len(groups) for each in partitions.values()):
                masters |= self._lost(group, "the ranks and the model differ in their number of groups")
            else:
                masters |= self._join(group, {rank: each[index] for rank, each in partitions.items()})
        tree = {key: value for key, value in model.items() if key not in _LAYOUT_KEYS}
        if self.is_stage_3:  # its parameters are empty placeholders there
            tree["module"] = {name: t for name, t in model["module"].items() if not isinstance(t, Tensor) or t.count}
        return tree | {"state_dict": self.state_dict(masters), "optimizer": self._optimizer(groups)}

    @property
    def param_shapes(self) -> Tree:
        """For each group, the shape of each trained parameter. The oldest files have one group, and no list."""
        listed = self._model["param_shapes"]
        return [listed] if isinstance(listed, dict) else listed

    @property
    def _model(self) -> Tree:
        return self.models[min(self.models)]

    @property
    def _wrapper(self) -> Tree:
        """What ZeRO's own optimizer saved on one rank."""
        return next(iter(self.optimizers.values()), {})

    def _groups(self) -> list[ParameterGroup]:
        listed = self.param_shapes
        if sum(map(len, listed)) > limits.MAX_TENSORS:
            raise TfdebugError(f"{self.path}: past the limit of {limits.MAX_TENSORS:,} tensors")
        paddings = self._wrapper.get("param_alignment_paddings") or [()] * len(listed)
        groups = []
        for shapes, padding in zip(listed, paddings, strict=True):
            if padding and not (len(padding) == len(shapes) and all(type(p) is int and p >= 0 for p in padding)):
                raise ValueError("paddings that do not fit their parameters")
            groups.append(ParameterGroup(self._shapes(shapes), self.ranks, self.is_stage_3, self.path, padding or ()))
        return groups

    def _shapes(self, shapes: Tree) -> dict[str, Shape]:
        return {name: checked_shape(shape, self.path) for name, shape in shapes.items()}

    def _join(self, group: ParameterGroup, partitions: dict[int, Tree]) -> dict[str, Tensor]:
        if self.unreadable:
            return group.unread(self.unreadable)
        try:
            return group.join(_only_tensors(partitions))
        except PartitionError as error:
            return self._lost(group, str(error))

    def _lost(self, group: ParameterGroup, why: str) -> dict[str, Tensor]:
        self.partition_errors.append(
            f"The partitions of the group of {next(iter(group.shapes), '?')} do not add up: {why}"
        )
        return group.unread(DAMAGED)

    def state_dict(self, masters: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the weights as zero_to_fp32.py does, in the module's order.

        Unlike that script, it includes the frozen weights in stage 1.
        """
        model = self._model
        tensors = self._frozen() | masters
        for name, source in (model.get("shared_params") or {}).items():
            if source in tensors:
                tensors[name] = tensors[source]
        buffers = set(model.get("buffer_names") or ())
        ordered = {}
        for name, stored in model["module"].items():
            if name in tensors:
                ordered[name] = tensors[name]
            elif not isinstance(stored, Tensor) or EXTRA_STATE.search(name):
                continue
            elif name in buffers:
                ordered[name] = _as_float32(stored)
            elif self.is_stage_3 and not stored.count:
                ordered[name] = Tensor("", stored.dtype, stored.shape, (), self.path, "no rank's partition holds it")
            else:
                ordered[name] = stored
        return ordered | tensors

    def _frozen(self) -> dict[str, Tensor]:
        frozen: dict[str, Tensor] = {}
        for name, shape in self._shapes(self._model.get("frozen_param_shapes") or {}).items():
            fragments = {rank: model["frozen_param_fragments"][name] for rank, model in self.models.items()}
            if self.is_stage_3:
                frozen |= self._join(
                    ParameterGroup({name: shape}, self.ranks, is_stage_3=True, path=self.path), fragments
                )
            else:
                frozen[name] = _only_tensors(fragments)[0]
        return frozen

    def _optimizer(self, groups: list[ParameterGroup]) -> dict[str, Tree]:
        """Returns the optimizer's state for each parameter, as a torch `state_dict()`.

        The inner optimizer sees each partition as one parameter, numbered as the groups are.
        """
        inner = {rank: _inner_optimizer(state) for rank, state in self.optimizers.items()}
        first = _inner_optimizer(self._wrapper)
        numbered = {str(index): group for index, group in enumerate(groups)}
        state: dict[str, dict[str, Tree]] = {}
        steps: dict[str, Tree] = {}
        param_groups, unjoined = [], {}
        for settings in first["param_groups"]:
            indices = [str(index) for index in settings["params"] if type(index) is int and str(index) in numbered]
            indices = [index for index in dict.fromkeys(indices) if index not in steps]
            steps |= dict.fromkeys(indices, settings.get("step"))  # fused optimizers count for a whole group
            param_groups.append(settings | {"params": [name for index in indices for name in numbered[index].shapes]})
        for index, group in numbered.items():
            for key, value in ({"step": steps.get(index)} | first["state"].get(index, {})).items():
                parts = {rank: each["state"].get(index, {}).get(key) for rank, each in inner.items()}
                if key in _MOMENTS:
                    values: dict[str, Tree] = self._join(group, parts)
                elif key == "step" or not isinstance(value, Tensor) or not value.shape:
                    values = dict.fromkeys(group.shapes if value is not None else (), value)
                else:
                    try:
                        values = group.join(_only_tensors(parts))
                    except PartitionError:  # an optimizer may keep state of any size
                        values = {}
                        unjoined[f"{index}.{key}"] = {f"rank_{rank}": t for rank, t in parts.items()}
                for name, each in values.items():
                    state.setdefault(name, {})[key] = each
        scaling = {key: self._wrapper[key] for key in ("loss_scaler", "overflow") if key in self._wrapper}
        return {"state": state, "param_groups": param_groups, "unjoined": unjoined} | scaling


def _inner_optimizer(state: Tree) -> Tree:
    inner = state.get("base_optimizer_state") or state.get("optimizer_state_dict") or []
    if isinstance(inner, list):  # an elastic checkpoint keeps no settings but a fused optimizer's step
        step = {"step": state[_ELASTIC_STEP]} if _ELASTIC_STEP in state else {}
        groups = [step | {"params": [index]} for index in range(len(inner))]
        return {"state": {str(index): each for index, each in enumerate(inner)}, "param_groups": groups}
    return inner


def _only_tensors(values: dict[int, Tree]) -> dict[int, Tensor]:
    if strange := [rank for rank, value in values.items() if not isinstance(value, Tensor)]:
        raise PartitionError(f"rank {strange[0]} holds no tensor for it")
    return values


class _Widened(Struct, frozen=True):
    """Decodes a buffer of narrow floats to float32."""

    stored: Tensor
    unit: int = 1

    def open(self, reader: Reader) -> Decode:
        return lambda start, stop: reader.values(self.stored, start, stop)


def _as_float32(buffer: Tensor) -> Tensor:
    if buffer.dtype.kind != "float" or not buffer.dtype.is_narrow or buffer.unreadable:
        return buffer
    return decoded_tensor("", buffer.shape, _Widened(buffer), buffer.path, None)

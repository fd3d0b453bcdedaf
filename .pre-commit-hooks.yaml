- id: tfdebug
  name: tfdebug inspect
  description: Check the health of the checkpoints that are being committed.
  entry: tfdebug inspect --quiet
  language: python
  files: \.(safetensors|sft|pt|pth|ckpt|h5|hdf5|keras|npz|gguf|onnx)$
  require_serial: true
- id: tfdebug-load
  name: tfdebug inspect --load
  description: Also ask transformers or diffusers whether the models that are being committed load.
  entry: tfdebug inspect --quiet --load
  language: python
  additional_dependencies: [".[load]"]
  files: (^|/)(model|diffusion_pytorch_model)\.safetensors(\.index\.json)?$
  require_serial: true

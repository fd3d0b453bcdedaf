- id: tfdebug
  name: tfdebug inspect
  description: Check the health of the checkpoints that are being committed.
  entry: tfdebug inspect --quiet
  language: python
  files: \.(safetensors|sft|pt|pth|ckpt|h5|hdf5|keras|npz|gguf|onnx)$
  require_serial: true

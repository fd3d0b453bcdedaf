- id: tfdebug
  name: tfdebug inspect
  description: Check the health of the checkpoints that are being committed.
  entry: tfdebug inspect --quiet
  language: python
  files: \.(safetensors|sft)$
  require_serial: true

# Runs the action on a sound model and on a broken one. `actionlint` checks action.yml through this file.
name: Action
on:
  pull_request:
  workflow_dispatch:
permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - id: sound
        uses: ./
        with:
          paths: fixtures/safetensors/sharded
          fail-on: warning
      - id: broken
        uses: ./
        continue-on-error: true
        with:
          command: inspect
          paths: fixtures/demo
          args: --verify
      - name: Check the outputs
        env:
          RESULTS: ${{ steps.sound.outputs.verdict }} ${{ steps.broken.outputs.verdict }} ${{ steps.broken.outputs.exit-code }}
          REPORT: ${{ steps.broken.outputs.report }}
        run: |
          test "$RESULTS" = "pass fail 1"
          grep -q non-finite "$REPORT"

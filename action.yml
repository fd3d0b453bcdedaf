name: tfdebug
description: Check model checkpoints or a training run, and fail the job if something is wrong with them.
branding:
  icon: check-circle
  color: green

inputs:
  command:
    description: The tfdebug command to run, such as inspect, compare, run or lint.
    default: inspect
  paths:
    description: What to check, with one path, URL or glob pattern on each line.
    required: true
  fail-on:
    description: The severity that fails the step (error, warning or never). By default the policy file's, or else error.
    default: ""
  args:
    description: Further arguments, quoted as in a shell. The action sets --format and --output itself.
    default: ""
  extras:
    description: The extras of tfdebug to install, separated by commas, such as load,gguf.
    default: ""
  packages:
    description: Further pip requirements, one on each line, such as the version of transformers that you deploy.
    default: ""

outputs:
  verdict:
    description: pass, warn, incomplete or fail. With several reports, the worst.
    value: ${{ steps.gate.outputs.verdict }}
  exit-code:
    description: The exit code of tfdebug, with which the step also ends.
    value: ${{ steps.gate.outputs.exit-code }}
  report:
    description: The path of the JSON report. It is empty if tfdebug stopped before it could write one.
    value: ${{ steps.gate.outputs.report }}

# Inputs reach the scripts only as environment variables, so that no file name or branch name can run as code.
runs:
  using: composite
  steps:
    - id: install
      name: Install tfdebug
      shell: bash
      env:
        INPUT_EXTRAS: ${{ inputs.extras }}
        INPUT_PACKAGES: ${{ inputs.packages }}
      run: bash "$GITHUB_ACTION_PATH/.github/action/install.sh"
    - id: gate
      name: Run tfdebug
      shell: bash
      env:
        INSTALLED_PYTHON: ${{ steps.install.outputs.python }}
        INPUT_COMMAND: ${{ inputs.command }}
        INPUT_PATHS: ${{ inputs.paths }}
        INPUT_FAIL_ON: ${{ inputs.fail-on }}
        INPUT_ARGS: ${{ inputs.args }}
      run: |
        "$INSTALLED_PYTHON" "$GITHUB_ACTION_PATH/.github/action/gate.py"

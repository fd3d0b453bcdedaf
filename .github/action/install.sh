#!/usr/bin/env bash
# Installs tfdebug from the action's own checkout, apart from the job's packages. Later steps reuse the environment.
set -euo pipefail

if [[ $RUNNER_OS == Windows ]]; then
    echo "::error title=tfdebug::Windows is not supported. Run this job on Linux, such as ubuntu-latest."
    exit 2
fi

extras=${INPUT_EXTRAS//[[:space:]]/}
requirements=("$GITHUB_ACTION_PATH${extras:+[$extras]}")
while read -r package; do
    if [[ $package ]]; then requirements+=("$package"); fi
done <<<"$INPUT_PACKAGES"

environment=$RUNNER_TEMP/tfdebug-$(printf '%s\n' "$(command -v python3)" "${requirements[@]}" | cksum | cut -d ' ' -f 1)
if [[ ! -e $environment/.ready ]]; then
    python3 -I -m venv "$environment" || exit 2
    "$environment/bin/python" -I -m pip install --quiet --disable-pip-version-check -- "${requirements[@]}" || exit 2
    touch "$environment/.ready"
fi
echo "python=$environment/bin/python" >>"$GITHUB_OUTPUT"

# Scans the Hub every day, and opens an issue for each copy. docs/guides/scan.md explains the set-up.
# Save it as .github/workflows/scan.yml in a PRIVATE repository, beside the backup that
# `pree-hf keys export keyring-backup.json` wrote. That file is encrypted, and too large for a secret.
name: Scan the Hub

on:
  workflow_dispatch:
  schedule:
    - cron: "23 3 * * *"

permissions:
  contents: read
  issues: write

concurrency: scan

env:
  GH_REPO: ${{ github.repository }}

jobs:
  scan:
    runs-on: ubuntu-latest
    timeout-minutes: 240
    defaults:
      run:
        shell: bash
    steps:
      - name: Refuse to run in public, where anyone could read the findings
        env:
          GH_TOKEN: ${{ github.token }}
        run: test "$(gh api "repos/$GH_REPO" --jq .visibility)" = private

      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        env:
          # What pip installs, such as a wheel in this repository or git+https://...@COMMIT.
          PACKAGE: ${{ vars.PREE_HF_PACKAGE }}
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install "${PACKAGE:?Set the variable PREE_HF_PACKAGE}" gguf bitsandbytes
          echo "PREE_HF_HOME=$RUNNER_TEMP/pree-hf" >> "$GITHUB_ENV"

      # The memory alone. The keyring is in the folder beside it, and must never be cached.
      - uses: actions/cache/restore@v4
        with:
          path: ${{ runner.temp }}/pree-hf/cache/scan.json
          key: scan-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: scan-

      - name: Open the keyring
        env:
          PREE_HF_PASSPHRASE: ${{ secrets.PREE_HF_PASSPHRASE }}
        run: pree-hf keys import keyring-backup.json

      - name: Scan
        timeout-minutes: 200
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        # Add --mine for each account of yours. The last step tells a failure from the report.
        run: pree-hf scan --json > "$RUNNER_TEMP/report.json" || true

      - name: Remove the keyring
        if: always()
        run: rm -rf "$RUNNER_TEMP/pree-hf/keyring"

      - uses: actions/cache/save@v4
        if: always()
        with:
          path: ${{ runner.temp }}/pree-hf/cache/scan.json
          key: scan-${{ github.run_id }}-${{ github.run_attempt }}

      # Strangers choose file names. As indented JSON, they cannot act as Markdown or as commands.
      - name: Report
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          cd "$RUNNER_TEMP"
          jq -a '{summary, copies, notes, errors, error}' report.json | sed 's/^/    /' >> "$GITHUB_STEP_SUMMARY"
          gh issue list --state all --limit 10000 --json title --jq '.[].title' > known.txt
          jq -r '.copies[]?' report.json | while read -r repo; do
            grep -qxF "Copy: $repo" known.txt && continue
            jq -a --arg repo "$repo" '.results[] | select(.repo == $repo)' report.json | sed 's/^/    /' |
              gh issue create --title "Copy: $repo" --body-file -
          done
          test "$(jq .complete report.json)" = true

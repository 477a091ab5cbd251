# Self-play: the policy learns Nim from games against itself and its earlier snapshots.
#
#   rllib-ext train examples/self_play.yaml --out runs/nim
#   rllib-ext tournament runs/nim nim:short_sighted random --deterministic
#
# yaml-language-server: $schema=../docs/experiment.schema.json
env: nim:Nim  # The class Nim in nim.py, beside this file.
self_play:
  sides: [first, second]
  snapshots: 2
  evaluate_only: [script]  # It measures progress, and is never trained against.
heuristics:
  script: nim:short_sighted
stop:
  training_iteration: 8
config:
  seed: 0

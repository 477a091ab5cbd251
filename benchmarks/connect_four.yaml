# pgx's Connect Four, by self-play alone. The bot is only evaluated against.
env: pgx:connect_four
run: PPO
self_play:
  sides: [player_0, player_1]
  evaluate_only: [bot]
heuristics:
  bot: benchmarks.connect_four:win_or_block
stop:
  time_total_s: 600

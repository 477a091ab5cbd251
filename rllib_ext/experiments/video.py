"""Records play as an animated GIF."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rllib_ext.errors import SettingError
from rllib_ext.rllib.mapper import Mapper
from rllib_ext.rllib.playing import Lineup, play_out
from rllib_ext.rollout.collector import Rollout

MAX_FRAMES = 2000


class _Camera(Mapper):
    watches_steps = True
    env: Any

    def __init__(self, config: Any, seed: int) -> None:
        super().__init__(config, seed)
        self.frames: list[Image.Image] = []
        self.episodes_left = 0

    def started(self, *args: Any, **kwargs: Any) -> None:
        if self.episodes_left and len(self.frames) < MAX_FRAMES:
            try:
                picture = self.env.render()
            except NotImplementedError:
                picture = None
            picture = picture[0] if isinstance(picture, tuple | list) else picture
            if np.ndim(picture) != 3:
                raise SettingError(
                    '--video needs an environment whose render() gives an "rgb_array".'
                )
            self.frames.append(
                Image.fromarray(np.asarray(picture, np.uint8)).quantize(128, method=2)
            )

    stepped = started

    def ended(self, episode: Any) -> None:
        self.episodes_left -= 1


class Film:
    """Its `play` is for `lineup`, or for each of its seatings in turn."""

    def __init__(self, lineup: Lineup, path: Path) -> None:
        if path.suffix.lower() != ".gif":
            raise SettingError(f"--video writes a .gif file, not {path.name}.")
        lineup.config.env_config = {**lineup.config.env_config, "render_mode": "rgb_array"}
        self.path, self.frames, self.rate = path, list[Image.Image](), 10

    def play(self, lineup: Lineup, episodes: int, seed: int) -> tuple[Rollout, dict[str, Any]]:
        try:
            collector = lineup.collector(1, seed, _Camera)
        except SettingError as error:
            raise SettingError(f'--video passes render_mode="rgb_array". {error}') from error
        camera = collector.observer
        assert isinstance(camera, _Camera)
        camera.env, camera.episodes_left, camera.frames = (
            collector.envs.envs[0],
            episodes,
            self.frames,
        )
        self.rate = (getattr(camera.env, "metadata", None) or {}).get("render_fps") or self.rate
        return play_out(collector, episodes)

    def save(self) -> None:
        (first, *others), duration = self.frames, max(1000 / self.rate, 20)
        first.save(self.path, save_all=True, append_images=others, duration=duration, loop=0)
        end = ", the most that a video holds." if len(self.frames) == MAX_FRAMES else "."
        print(f"Wrote {len(self.frames)} frames to {self.path}{end}")

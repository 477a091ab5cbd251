"""Records play as an animated GIF."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rllib_ext.errors import SettingError
from rllib_ext.rllib.playing import Lineup, Mapper, scored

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


def record(lineup: Lineup, episodes: int, seed: int, path: Path) -> dict[str, Any]:
    if path.suffix.lower() != ".gif":
        raise SettingError(f"--video writes a .gif file, not {path.name}.")
    lineup.config.env_config = {**lineup.config.env_config, "render_mode": "rgb_array"}
    try:
        collector = lineup.collector(1, seed, _Camera)
    except SettingError as error:
        raise SettingError(f'--video passes render_mode="rgb_array". {error}') from error
    camera = collector.observer
    assert isinstance(camera, _Camera)
    camera.env, camera.episodes_left = collector.envs.envs[0], episodes
    figures = scored(collector, episodes)
    rate = (getattr(camera.env, "metadata", None) or {}).get("render_fps") or 10
    first, *others = camera.frames
    first.save(path, save_all=True, append_images=others, duration=max(1000 / rate, 20), loop=0)
    print(
        f"Wrote {len(camera.frames)} frames to {path}"
        + (", the most that a video holds." if len(camera.frames) == MAX_FRAMES else ".")
    )
    return figures

"""Keys of a FLUX LoRA that have no place in the base. As in diffusers, the rest still applies."""

import re
from collections.abc import Iterable, Mapping

from shardload.loader.adapters.edits import Translation
from shardload.loader.core.errors import NameFinder, quote, quote_some
from shardload.loader.core.report import Note

_CLIP_PROJECTION = ("text_encoder", "text_projection")
_GUIDANCE = re.compile(r"(guidance_in|time_text_embed_guidance_embedder)_")


class Passengers:
    def __init__(self) -> None:
        self._matched: set[str] = set()
        """The components in which some key has found its module."""
        self._strays: dict[str, dict[str, str]] = {}
        """For each component, its other keys, with the modules that they name."""
        self._foreign: list[str] = []

    def add(self, component: str, module: str, keys: Iterable[str], *, found: bool) -> None:
        if found:
            self._matched.add(component)
        else:
            self._strays.setdefault(component, {}).update(dict.fromkeys(keys, module))

    def add_foreign(self, key: str) -> None:
        """A key that is no part of a LoRA, such as an embedding that was trained along with it."""
        self._foreign.append(key)

    def settle(
        self, result: Translation, adapter: str, base: str, modules: Mapping[str, Iterable[str]]
    ) -> None:
        """Turn all into notes and problems. `modules` has those of each loaded component."""

        def skip(keys: Iterable[str], reason: str, warning: str | None) -> None:
            result.notes += [Note("skipped", key, reason) for key in keys]
            result.notes += [Note("warning", adapter, warning)] if warning else []

        for component, strays in self._strays.items():
            if component not in modules:
                warning = f"its keys for the {component} are skipped: {base} has none"
                skip(strays, f"for the {component}, which is not loaded", warning)
                continue
            unused = [k for k, m in strays.items() if (component, m) == _CLIP_PROJECTION]
            skip(unused, "FLUX.1 does not use CLIP's projection", None)
            if guidance := [key for key, module in strays.items() if _GUIDANCE.match(module)]:
                warning = f"its keys for guidance are skipped: {base} takes none, like schnell"
                skip(guidance, "the base takes no guidance", warning)
            if not (rest := [key for key in strays if key not in unused + guidance]):
                continue
            nearest = NameFinder(modules[component]).nearest(strays[rest[0]])
            fault = f"{quote_some(rest, 1)} matches nothing in the {component}"
            fault += f"; the nearest module there is {quote(nearest)}" if nearest else ""
            if component in self._matched:
                skip(rest, f"it matches nothing in the {component}", f"{fault}; those are skipped")
            else:
                result.problems.append(f"{fault}; the adapter is for another model")
        if self._foreign:
            warning = f"{quote_some(self._foreign, 3)} belong to no known LoRA format: skipped"
            skip(self._foreign, "it belongs to no known LoRA format", warning)
        if not result.edits and not result.problems:
            parts = quote_some([name for name in self._strays if name not in modules])
            result.problems.append(
                f"it changes only {parts or 'unused parts'}, and so nothing that is loaded"
            )

"""Groups, freezing and stop_gradient. They are the script's to set, so a restore only warns."""

from collections.abc import Iterable, Mapping

from thinc_shims.optimizers.groups import DEFAULT_GROUP
from thinc_shims.shims.settings import Settings

from .records import Record


def settings_record(settings: Settings, names: Iterable[str], with_frozen: bool) -> Record:
    """Describe the settings that aren't the defaults. A shim's metadata has its freezing."""
    names = list(names)
    groups = {
        name: {key: x for key, x in group._asdict().items() if x != getattr(DEFAULT_GROUP, key)}
        for name in (names if settings.has_groups else ())
        if (group := settings.group(name)) != DEFAULT_GROUP
    }
    frozen = [name for name in names if with_frozen and name in settings.frozen]
    found = {"groups": groups, "frozen": frozen, "stop_gradient": settings.stop_gradient}
    found = {key: item for key, item in found.items() if item}
    return {"settings": found} if found else {}


def freezing_note(path: str, was_frozen: bool, is_frozen: bool) -> list[str]:
    was, now = ("frozen" if each else "trainable" for each in (was_frozen, is_frozen))
    note = (
        f"{path!r} was {was} when it was saved, and here is {now}. To go on as before, make it "
        f"{was} again."
    )
    return [note] if was != now else []


def settings_notes(
    prefix: str, saved: Record, settings: Settings, names: Mapping[str, str]
) -> list[str]:
    """Describe the first group that differs, and stop_gradient if that does.

    `names` gives the saved name of each weight, by its name here.
    """
    notes = []
    if (was := saved.get("stop_gradient", False)) != settings.stop_gradient:
        notes.append(
            f"{prefix!r} was saved with stop_gradient={was}, and here has "
            f"{settings.stop_gradient}. To go on as before, wrap it as it was then."
        )
    groups = saved.get("groups", {})
    for name, source in names.items() if groups or settings.has_groups else ():
        now = settings.group(name)._asdict()
        then = DEFAULT_GROUP._asdict() | groups.get(source, {})
        if differing := [key for key in now if now[key] != then[key]]:
            old, new = (", ".join(f"{k}={x[k]}" for k in differing) for x in (then, now))
            notes.append(
                f"'{prefix}/{name}' had {old} when it was saved, and here has {new}. To go on as "
                "before, make the same calls of param_group."
            )
            break
    return notes

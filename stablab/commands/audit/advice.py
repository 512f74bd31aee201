"""The modules to keep in float32, found and verified by running the model with them kept."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from stablab.commands.audit.rows import AuditedRun, audit_run
from stablab.results.audit import Advice
from stablab.tracing.torch.watch.model import Model, Setting
from stablab.tracing.torch.watch.precision import is_within, matching, outermost, with_tied

_MOST_RUNS = 8


def advise(model: Model, audited: AuditedRun) -> Advice | None:
    if not audited.suspects or not audited.setting.format.is_narrow:
        return None
    for _ in range(_MOST_RUNS):
        wider = _widened(model, audited)
        if not audited.suspects or wider == audited.setting:
            break
        audited = audit_run(model, wider)
    return Advice(
        keep=list(audited.setting.keep),
        wide=list(audited.setting.wide),
        verified=not audited.suspects and audited.run.output_error is not None,
        output_error=audited.run.output_error,
        still_failing=list(audited.suspects),
        groups=_repeated(model, audited.setting.keep),
    )


def _repeated(model: Model, names: Collection[str]) -> dict[str, list[str]]:
    """Patterns such as "*.wo" that several of these modules match, with all that each matches."""
    ends = Counter(name.rpartition(".")[2] for name in names if "." in name)
    patterns = (f"*.{end}" for end, count in ends.items() if count > 1 and not end.isdigit())
    return {pattern: matching(model.module, [pattern]) for pattern in patterns}


def _senders(audited: AuditedRun, holder: str) -> list[str]:
    """The modules whose rounded results reach `holder`, directly or through wide ones."""
    reached = [holder]
    senders: dict[str, None] = {}
    for receiver in reached:
        for source, target in audited.flows:
            if is_within(target, receiver) and not any(is_within(source, x) for x in reached):
                kept = next((x for x in audited.setting.keep if is_within(source, x)), source)
                if kept in audited.setting.wide:
                    reached.append(kept)
                else:
                    senders[kept] = None
    return list(senders)


def _widened(model: Model, audited: AuditedRun) -> Setting:
    """The setting with every suspect kept, or with more kept around one that already is."""
    setting = audited.setting
    keep, wide = dict.fromkeys(setting.keep), set(setting.wide)
    # Gradients say little while forward results are being replaced, so those are mended first.
    forward = {
        name: x
        for name, x in audited.suspects.items()
        if x.verdict == "unstable" and "overflow" in x.kinds and not x.site.backward
    }
    for name, finding in (forward or audited.suspects).items():
        holder = next((outer for outer in setting.keep if is_within(name, outer)), None)
        if holder is None:
            keep[name] = None
        elif {"amplification", "mismatch"} & {*finding.kinds}:
            # Its arithmetic is in float32 now, so what it is given has been rounded too far.
            senders = _senders(audited, holder)
            keep |= dict.fromkeys(senders or [holder.rpartition(".")[0]])
            wide |= {*filter(None, senders)}
        elif finding.site.backward and finding.receiver is not None:
            # The gradient does not fit, so the tensor that it belongs to must stay wide.
            keep[finding.receiver] = None
            wide.add(finding.receiver)
        elif (
            finding.site.operation == "_to_copy"
            and not finding.site.backward
            and holder not in wide
        ):
            wide.add(
                holder
            )  # its result does not fit; if the next module cannot take it, it raises
        elif "error" in finding.kinds and holder:
            keep[holder.rpartition(".")[0]] = None
    for twins in _repeated(model, keep).values():  # other inputs would break the other layers
        keep |= dict.fromkeys(twins)
        wide |= set() if wide.isdisjoint(twins) else {*twins}
    names = outermost(keep) if setting.autocast else with_tied(model.module, keep)
    stay_wide = tuple(name for name in names if name in wide)
    return replace(setting, keep=tuple(names), wide=stay_wide)

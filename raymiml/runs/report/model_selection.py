"""The report's sections on model selection: a sweep's trials, and a comparison."""

from collections import Counter
from collections.abc import Sequence

from raymiml.config.search_section import SearchSection
from raymiml.core.messages import counted, listing
from raymiml.evaluation import uncertainty
from raymiml.evaluation.intervals import Intervals
from raymiml.evaluation.metrics import LOWER_IS_BETTER
from raymiml.runs.comparison.results import ComparisonResults, ComparisonRow
from raymiml.runs.report import plots
from raymiml.runs.report.page import HighlightedCell, Section, Table
from raymiml.runs.report.privacy import without_shared_folder
from raymiml.runs.report.scores import METRIC_TITLES, interval_cell
from raymiml.runs.tuning.trial import Trial

_K_AND_D = {"subset_size": "k (subset_size)", "n_subtasks": "d (n_subtasks)"}
_MAIN_METRICS = ("f1_micro", "f1_macro", "map", "auc_macro")
_TONES = {"better": "good", "worse": "bad"}


def sweep_section(search: SearchSection, trials: Sequence[Trial], best: Trial) -> Section:
    """Plot and list a sweep's trials."""
    metric = str(search.metric)
    title, is_loss = METRIC_TITLES.get(metric, (metric,))[0], metric in LOWER_IS_BETTER
    score_of = {t.number: trials[(t.same_as or t.number) - 1].scores.get(metric) for t in trials}
    scored = [trial for trial in trials if score_of[trial.number] is not None]
    # Worst first, so that the best trial of a cell is the one that stays in it.
    scored.sort(key=lambda trial: score_of[trial.number] or 0, reverse=is_loss)
    scores = [score_of[trial.number] or 0 for trial in scored]

    pictures = []
    cells = {tuple(map(t.settings.get, _K_AND_D)): s for t, s in zip(scored, scores, strict=True)}
    if grid := {(k, d): s for (k, d), s in cells.items() if type(k) is int and type(d) is int}:
        pictures.append(plots.heat_map(grid, list(_K_AND_D.values()), f"Best {title}", is_loss))
    for name, space in search.space.items():
        values = [t.settings[name] for t in scored]
        if any(isinstance(value, str) for value in values):
            # A drawing is not searched for the folders that a report leaves out.
            values = without_shared_folder(list(map(str, values)))
        scale = ("log" if space["log"] else "linear") if isinstance(space, dict) else None
        star = scored.index(best)
        pictures.append(plots.against_setting(name, values, title, scores, star, scale))

    endings = listing(f"{n} {status}" for status, n in Counter(t.status for t in trials).items())
    notes = [
        f"{counted(len(trials), 'trial')} ({endings}), judged by {title} on the validation part. "
        f"Trial {best.number}, the star, was refitted, with "
        f"{listing(f'{name} {value}' for name, value in best.settings.items())}.",
        "Trials that stopped early or failed have no score, and are not drawn. The other settings "
        "vary within each plot.",
    ]
    unscored = [trial for trial in trials if score_of[trial.number] is None]
    rows = [
        [t.number, t.error or t.status, *t.settings.values(), score_of[t.number]]
        for t in [*reversed(scored), *unscored]
    ]
    rows = [[f"{v:g}" if type(v) is float else str(v) for v in row[:-1]] + row[-1:] for row in rows]
    table = Table(["Trial", "Status", *best.settings, title], rows, True, [title], n_texts=2)
    return Section("sweep", "Sweep", notes, [table], pictures)


def comparison_sections(
    results: ComparisonResults, intervals: Intervals, protocol: str, cautions: Sequence[str]
) -> list[Section]:
    """Plot and list each model's scores. `protocol` is a sentence on the splits."""
    notes = [
        f"{protocol} Each cell is the mean test score, ± its standard deviation if it varies.",
        f"“Better” and “worse” are against {results.reference}, at the {uncertainty.LEVEL:.0%} "
        f"level, by {results.test_name}. It allows for there being several rivals.",
        *_summarise_tests(results.rows_for("f1_micro")),
    ]
    pictures = [
        plots.by_model({m: results.values(m, key) for m in results.scores}, METRIC_TITLES[key][0])
        for key in _MAIN_METRICS
    ]
    rest = [key for key in METRIC_TITLES if key not in _MAIN_METRICS]
    tables = [_scores_table(results, keys) for keys in (_MAIN_METRICS, rest)]
    section = Section("comparison", "Comparison", notes, tables, pictures, cautions=cautions)
    return [section, _reference_section(results, intervals)]


def _summarise_tests(rows: Sequence[ComparisonRow]) -> list[str]:
    words = {"worse": "is better than", "unclear": "cannot be told from", "better": "is worse than"}
    found = [
        f"{phrase} {listing(names)}"
        for verdict, phrase in words.items()
        if (names := [row.model for row in rows if row.verdict == verdict])
    ]
    return [f"By micro F1, {rows[0].model} {'; and '.join(found)}."] if found else []


def _scores_table(results: ComparisonResults, keys: Sequence[str]) -> Table:
    def cell(row: ComparisonRow) -> HighlightedCell:
        tone = _TONES.get(str(row.verdict), "")
        text = row.mean_and_deviation
        return HighlightedCell(f"{row.verdict}: {text}" if tone else text, tone)

    rows = [[model, *map(cell, own)] for model, own in results.by_model(keys).items()]
    return Table(["Model", *(METRIC_TITLES[key][0] for key in keys)], rows)


def _reference_section(results: ComparisonResults, intervals: Intervals) -> Section:
    rows = [
        [*words, results.rows_for(key)[0].mean, interval_cell(intervals[key])]
        for key, words in METRIC_TITLES.items()
    ]
    table = Table(["Metric", "Asks", "Mean", "95% interval"], rows, bars=["Mean"], n_texts=2)
    return Section("scores", f"Scores of {results.reference}", tables=[table])

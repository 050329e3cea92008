"""Put together the page of `fedrun report --format html`."""

from fedrun import __version__
from fedrun.report import by_client, labels, plot, repeat, tables, titles
from fedrun.report.contents import Contents
from fedrun.report.groups import Group
from fedrun.report.html import Picture, Section, page
from fedrun.report.plot_clients import draw_clients
from fedrun.runs.loggers.tensorboard import read_picture
from fedrun.support.tags import format_label, metric_of

_MAX_PARTITIONS = 12
_MAX_OPEN_ROWS = 10  # A longer table of clients is folded away, and a plot does not name them.


def report_page(contents: Contents) -> str:
    runs = [run for group in contents.groups for run in group.runs]
    names = dict.fromkeys(folder.resolve().name for folder in contents.options.folders)
    finished = sum(run.status == "finished" for run in runs)
    versions = {run.record.get("versions", {}).get("torch") for run in runs} - {None}
    subtitle = f"{finished:,} of {len(runs):,} runs have finished. Made with fedrun {__version__}"
    subtitle += f" and PyTorch {', '.join(sorted(versions))}." if versions else "."
    commands = Section(
        "Commands",
        "These repeat the runs and this page, in a folder that has the same data and code.",
        commands=repeat.commands(contents.runs, contents.options),
    )
    sections = [_scores(contents), _curves(contents), _clients(contents)]
    sections += [_partitions(contents.groups), _warnings(contents), commands]
    return page(", ".join(names), subtitle, sections)


def _scores(contents: Contents) -> Section:
    table = contents.comparison().table(contents.averaging, contents.cautions, [])
    details = tables.long_table(contents.summaries(), contents.numbers, remarks=[])
    return Section("Scores", tables=[table], folded_tables=[("All groups of runs", details)])


def _curves(contents: Contents) -> Section:
    """Each panel is a picture of its own, so that a narrow window can stack them."""
    pictures = []
    for panel in contents.panels(further=["test/loss"]):
        names = [format_label(metric.name) for metric in panel.metrics]
        description = ", ".join(filter(None, [*names, panel.title]))
        pictures.append(Picture.of_figure(description, plot.draw_panels(contents, [panel], False)))
    if contents.options.paths:
        figure = plot.draw_panels(contents, [], has_paths=True)
        pictures.insert(1, Picture.of_figure("the paths of the weights", figure))
    spread = "A bar" if contents.x_setting else "A band"
    text = f"Lines are means over seeds. {spread} spans one standard deviation on each side."
    return Section("Curves", text, pictures=pictures)


def _clients(contents: Contents) -> Section:
    """Give a table and a plot for each problem, since different problems have different clients."""
    section, options = Section("Scores by client"), contents.options
    metrics = [metric_of(contents.metrics[0].name), *by_client.USUAL_METRICS]
    keys = options.columns or labels.varied_conditions(contents.groups)
    by_place = labels.split_by(contents.groups, keys, is_printed=True)
    all_names = plot.method_names(contents)
    for place, of_place in by_place.items():
        if not (groups := list(filter(by_client.has_client_scores, of_place))):
            continue
        clients = by_client.ClientTable(groups, metrics, options)
        names, title = list(map(titles.legend, groups)), titles.title(keys, place)
        table = clients.table([name or "score" for name in names], footer=[])
        if len(by_place) == 1 and len(clients.rows) <= _MAX_OPEN_ROWS:
            section.tables.append(table)
        else:
            section.folded_tables.append(
                (f"Each client's score: {title}".removesuffix(": "), table)
            )
        figure = draw_clients(clients, names, [*all_names, *names], _MAX_OPEN_ROWS)
        section.pictures.append(
            Picture.of_figure("scores by client", figure)._replace(caption=title)
        )
    if not all(map(by_client.has_client_scores, contents.groups)):
        which = "Some runs have no" if section.pictures else "No run has"
        section.text = f"{which} scores by client. They need a test split and eval.clients=true."
    elif section.pictures:
        section.text = (
            "A plot of a few clients shows their means and deviations over seeds. "
            "With many, it sorts all their scores."
        )
    return section


def _partitions(groups: list[Group]) -> Section:
    """Show the picture that a run has stored, for each different data set and partition."""
    keys = labels.varied_conditions(groups)
    keys = [key for key in keys if key.partition(".")[0] in ("data", "partition")]
    by_place = labels.split_by(groups, keys, is_printed=True)
    section = Section("Partition")
    for place, of_place in list(by_place.items())[:_MAX_PARTITIONS]:
        run = of_place[0].example
        if picture := read_picture(run.job.folder, "partition"):
            caption = [titles.title(keys, place), f"seed {run.job.settings.data_seed}"]
            section.pictures.append(Picture.of_png(", ".join(filter(None, caption)), picture))
    if not section.pictures:
        section.text = "No run has stored a picture of its partition."
    elif len(by_place) > _MAX_PARTITIONS:
        section.text = f"These are the first {_MAX_PARTITIONS} of {len(by_place):,} partitions."
    return section


def _warnings(contents: Contents) -> Section:
    affected: dict[str, list[str]] = {}  # the groups' labels, by the warning's text
    for group in contents.groups:
        doubts = contents.summarise(group, contents.metrics[0].tag_of(group)).doubts
        for text in [*doubts, *group.warnings]:
            affected.setdefault(text, []).append(group.label)
    items = [*contents.cautions, *contents.edge_warnings]
    for text, names in affected.items():
        who = "All runs" if len(names) == len(contents.groups) else "; ".join(names)
        items.append(f"{who}: {text}")
    return Section("Warnings", "" if items else "There are none.", items=items)

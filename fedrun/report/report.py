"""Run `fedrun report`: print a table or a page, and draw a plot if one is asked for."""

from fedrun.report import by_client, formats, labels, tables, titles
from fedrun.report.contents import Contents, notes_on_mixed_inputs
from fedrun.report.groups import group_runs, read_runs
from fedrun.report.options import Options
from fedrun.support import console
from fedrun.support.tags import metric_of


def report(options: Options) -> None:
    if options.by and options.form != "html":  # The page always has the scores by client.
        return _report_by_client(options)
    contents = Contents(options)
    for line in contents.edge_warnings:
        console.warn(line)
    _print(contents)
    if options.plot:
        from fedrun.report import drawing, plot

        drawing.write(plot.draw_panels(contents, contents.panels(), options.paths), options.plot)


def _print(contents: Contents) -> None:
    options, numbers = contents.options, contents.numbers
    notes = [*contents.cautions, *contents.best_commands]
    if options.form == "html":
        from fedrun.report.page import report_page

        print(report_page(contents))
    elif options.wide or options.columns:
        comparison = contents.comparison()
        if options.form == "csv":
            formats.print_csv(comparison.csv(), [*comparison.cautions, *comparison.remarks, *notes])
        else:
            table = comparison.table(contents.averaging, contents.cautions, contents.best_commands)
            formats.print_table(table, options.form)
    elif options.form == "csv":
        formats.print_csv(tables.long_csv(contents.summaries(), numbers), notes)
    else:
        table = tables.long_table(contents.summaries(), numbers, [contents.averaging, *notes])
        formats.print_table(table, options.form)


def _report_by_client(options: Options) -> None:
    runs = read_runs(options.folders, names=())
    metrics = list(map(metric_of, options.metric_names)) or by_client.USUAL_METRICS
    groups = group_runs(runs)
    titles.rename(groups, dict(options.rename))
    if options.form == "latex":
        groups = list(map(titles.with_printed_names, groups))
    clients = by_client.ClientTable(groups, metrics, options)
    clients.notes += notes_on_mixed_inputs(runs)
    if options.form == "csv":
        formats.print_csv(clients.csv(), [*clients.warnings, *clients.notes])
    else:
        formats.print_table(clients.table(clients.methods, clients.warnings), options.form)
    if options.plot:
        from fedrun.report import drawing, plot_clients

        [groups] = labels.split_by(clients.groups, [], is_printed=True).values()
        names = list(map(titles.legend, groups))
        drawing.write(plot_clients.draw_clients(clients, names, names), options.plot)

"""What the process that commands are forked from loads first, so that no command has to."""

from importlib import import_module


def preload():
    from tuneyard.patches import import_bitsandbytes

    import_bitsandbytes()
    for name in ("flows", "cli.main", "cli.run", "worker.train", "worker.evaluate", "methods.sft.method"):
        import_module(f"tuneyard.{name}")
    for name in ("support.killer", "support.hub_server"):
        import_module(name)
    _compile_the_report()


def _compile_the_report():
    from tuneyard.reports import charts, html, markdown

    charts.loss_chart([charts.Curve("loss", "#000", [(1, 2.0), (2, 1.0)])], 2, 880, 300)
    for templates, ending in ((html._pages(), ".html.jinja"), (markdown._templates(), ".md.jinja")):
        for name in templates.list_templates():
            if name.endswith(ending):
                templates.get_template(name)

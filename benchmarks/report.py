"""Printing of results."""


class Report:
    def __init__(self):
        self.ratios = []

    def table(self, title, header, rows):
        print(f"\n### {title}\n")
        for line in header, ["---"] * len(header), *rows:
            self.row(line)

    def row(self, cells):
        print(f"| {' | '.join(map(cell, cells))} |", flush=True)

    def per_batch(self, title, seconds):
        self.table(title, ["", "µs per batch"], [[who, s * 1e6] for who, s in seconds.items()])

    def by_workload(self, title, contenders, costs):
        """`costs` has the seconds of each contender that ran, for each workload."""
        rows = [
            [who, *(cost[who] * 1e6 if who in cost else "not run" for cost in costs.values())]
            for who in contenders
        ]
        self.table(title, ["", *costs], rows)

    def ratio(self, measure, value, *, at_least=None, at_most=None, unit="×"):
        """Record a result for the last table. `None` is one that could not be measured."""
        target, met = "", ""
        if at_least is not None:
            target, met = f"≥ {at_least}{unit}", value is not None and value >= at_least
        if at_most is not None:
            target, met = f"≤ {at_most}{unit}", value is not None and value <= at_most
        met = {True: "yes", False: "**no**", "": ""}[met] if value is not None else ""
        self.ratios.append(
            [measure, "not run" if value is None else cell(value) + unit, target, met]
        )


def cell(value):
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{1 if abs(value) >= 10 else 2}f}"

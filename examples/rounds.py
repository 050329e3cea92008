"""Two stages, a participation and a logger."""

import csv

import fedrun


class Median(fedrun.Stage):
    def aggregate(self, updates, server):
        return {name: rows.quantile(0.5, dim=0) for name, rows in updates.items()}


class Signs(fedrun.Stage):
    """One bit for each weight. What that loses is sent in later rounds."""

    client_state = ("error",)

    def send(self, update, client):
        wanted = update["delta"] + client.state["error"]
        sent = wanted.sign() * wanted.abs().mean()
        client.state["error"] = wanted - sent
        return update | {"delta": sent}


class BySize(fedrun.Participation):
    """Larger clients are drawn more often, and then all count alike."""

    def draw(self, population):
        chances = population.sizes / population.sizes.sum()
        ids = population.rng.choice(len(population), population.cohort, replace=False, p=chances)
        return fedrun.Cohort(ids, weights=[1] * len(ids))


class Losses(fedrun.Logger):
    def open(self, run):
        self.file = (run.folder / "losses.csv").open("w", newline="")
        for row in run.history:  # the rounds before a resume
            self.log(row)

    def log(self, row):
        csv.writer(self.file).writerow([row["round"], row.get("test/loss")])

    def close(self, status):
        self.file.close()

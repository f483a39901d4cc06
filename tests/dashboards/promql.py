"""The pieces of PromQL that the dashboards share."""

KEY = "run, worker, device"
STEP = 'phase="step"'
PHASES = 'phase!="step"'
FIRING = 'alertname=~"Stepwatch.+", alertstate="firing"'
OF_EVERY_STEP = {"stepwatch_data_wait_seconds_total", "stepwatch_incomplete_steps_total"}
OVER_RANGE = "[$__range] @ end()"  # one answer for the whole graph, so that its lines do not come and go


def chosen(*variables):
    """Matchers for the variables' values.

    Grafana 11 leaves double quotes unescaped by default, so the values go into raw strings as regular expressions.
    """
    return ", ".join(f"{name}=~`${{{name}:regex}}`" for name in variables)


def labelled(vector):
    """Adds the label `series`: "node0/3 (rank 3)", without the parts that are unknown."""
    vector = f'label_replace({vector}, "of_device", "/$1", "device", "(.+)")'
    vector = f'label_replace({vector}, "of_rank", " (rank $1)", "rank", "(.+)")'
    return f'label_join({vector}, "series", "", "worker", "of_device", "of_rank")'


class Scope:
    """The series that some variables choose."""

    def __init__(self, *variables):
        self._matchers = chosen(*variables)

    def __call__(self, metric, *matchers):
        return f"{metric}{{{', '.join((self._matchers, *matchers))}}}"

    def recent(self, phase, stat="p50"):
        return self("stepwatch_recent_step_seconds", phase, f'stat="{stat}"')

    def normal(self, phase):
        return self("stepwatch_baseline_seconds", phase)

    def slowdown(self):
        return f"{self.recent(STEP)} / ignoring (stat) ({self.normal(STEP)} > 0)"

    def growth(self):
        return f"{self.recent(PHASES)} - ignoring (stat) {self.normal(PHASES)}"

    def live(self, vector):
        """A run that has stopped keeps its last values until it expires."""
        state = self("stepwatch_run_state", 'state=~"recording|between_windows"')
        return f"({vector}) and on ({KEY}) {state} == 1"

    def rate(self, counter):
        return f"rate({self(counter)}[$window])"

    def ratio(self, counter, per, by=""):
        """The mean over the series. Those in which `per` has not moved are unknown, not zero."""
        ratios = f"{self.rate(counter)} / ignoring ({by}) group_left () ({self.rate(per)} > 0)"
        return f"avg by ({by}) ({ratios})"

    def per_step(self, counter, by=""):
        """Steps without phases add no device time, so they must not lower its mean."""
        steps = "stepwatch_steps_total" if counter in OF_EVERY_STEP else "stepwatch_steps_with_phases_total"
        return self.ratio(counter, steps, by)

    def shares(self):
        phases = self.rate("stepwatch_step_phase_seconds_total")
        return f"sum by (phase) ({phases}) / on () group_left () (sum({phases}) > 0)"

    def named(self, vector, by="series"):
        """Joins in the label `series`. A rank that is learnt late also names the time before."""
        known = self("stepwatch:rank", 'rank!=""')
        later = f"topk by ({KEY}) (1, last_over_time({known}{OVER_RANGE}))"
        names = labelled(f"{known} or on ({KEY}) {later} or on ({KEY}) {self('stepwatch:rank')}")
        return f"max by ({by}) (({vector}) * on ({KEY}) group_left (series) {names})"

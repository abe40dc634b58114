"""Timing contenders side by side."""

import itertools
import statistics
import timeit


def interleaved(contenders, *, names=None, rounds=41, round_seconds=0.004):
    """Seconds per call for each of `contenders`, a dict of callables or of statements over `names`.

    The contenders take turns, in a changing order, so that the machine's drift falls on all alike.
    The first one's figure is its median. Each other's is that, times the median of its ratio to the
    first within a round.
    """
    timers = {label: timeit.Timer(code, globals=names) for label, code in contenders.items()}
    for timer in timers.values():
        timer.timeit(2)
    first = next(iter(timers))
    calls = max(1, round(round_seconds / min(timers[first].repeat(3, 1))))
    times = {label: [] for label in timers}
    for order in itertools.islice(itertools.cycle(itertools.permutations(timers)), rounds):
        for label in order:
            times[label].append(timers[label].timeit(calls) / calls)
    base = statistics.median(times[first])
    return {
        label: base
        * statistics.median(ours / theirs for ours, theirs in zip(seconds, times[first], strict=True))
        for label, seconds in times.items()
    }


def print_table(header, rows):
    """Print a Markdown table whose first column is text and whose others are figures."""
    print("| " + " | ".join(header) + " |")
    print("|---|" + "---:|" * (len(header) - 1))
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)
    print()

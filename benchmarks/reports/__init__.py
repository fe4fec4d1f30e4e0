"""Public reports of NaN or Inf in JAX programs, each reduced to a small program and its cure.

**Selection.** A keyword search of public GitHub threads, by library and by symptom, gave the
candidates: every result that reports a NaN or Inf in a JAX program. Each became a case unless

1. the excerpt that was read gives neither the cause nor enough to work it out,
2. another case has the same cause, in the same operation,
3. it needs a library beyond JAX and optax, or the reporter's own data, or
4. it does not reproduce on jax 0.10.2 on a CPU.

`dropped.py` lists those. Python code that has been mended since the report is written out as it
then behaved. No case was dropped, changed or relabelled after a tool had run on it.

**Reduction.** The cause is the report's. The program around it is ours, and has other lines that
could be to blame. `build(cured=True)` differs only in the cure, which shows that the cause is
right, and serves as a clean program. A cause that the excerpt does not state says "Our analysis".

**Labels** are model-labelled. `# origin` marks the line that makes the first NaN or Inf that
reaches the result, in the forward pass or by its derivative. For a fault inside JAX or optax, that
is the line that calls it. Where the value is there on purpose, as a mask or as missing data, the
mark is on the line that turns it into a fault, and for an argument also on its first reader.
"""

from benchmarks.reports.geometry import GEOMETRY
from benchmarks.reports.layers import LAYERS
from benchmarks.reports.numerics import NUMERICS
from benchmarks.reports.probability import PROBABILITY
from benchmarks.reports.steps import STEPS

REPORTS = [*GEOMETRY, *LAYERS, *NUMERICS, *PROBABILITY, *STEPS]

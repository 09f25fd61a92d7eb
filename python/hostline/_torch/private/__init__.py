"""Every use of torch's private interfaces and memory layouts.

They are used only with the versions of torch that hostline is tested with. Any other version gets
a fallback that needs nothing private, and that gives the same results more slowly:

| Module | With a tested torch | With any other |
|---|---|---|
| `eager` | Asks about modes and transforms directly | Takes the general path, by public calls |
| `tensors` | Lets Rust read a tensor in place | Asks by public calls, and forbids resizing |
| `workers` | Sees at once whether a function left a mode on | Asks by public calls |
| `dynamo`, `frame`, `inductor` | Compile a call into the graph | The call breaks the graph |
| `pools` | Routes a recorded launch's tensors to its graph | The same: torch has no public way |
| `launcher` | Makes Inductor's launcher release the GIL | Chooses Triton's launcher, which does |
"""

import torch

from hostline._versions import is_tested

IS_TESTED = is_tested(torch)

"""hostline's glue for torch. Importing this package imports nothing: each module loads on demand.

A compiled graph can hold tensors and numbers, but no Python function. So a compiled call travels
in two halves. Its tensors go through the graph, as the operands of an operator. Its function and
its other Python values go around the graph: the compiled frame *stages* them just before the graph
runs, and the operator picks them up. No guard depends on them, so new values compile nothing.

Each module uses only those above it:

| Module | Job |
|---|---|
| `plan` | Describes how to put the two halves of a call together again |
| `private/` | Holds every use of torch's private interfaces |
| `steps` | Keeps staged values alive for the backward pass |
| `site` | Stages one traced call, and queues it when its operator runs |
| `joins` | Joins a compiled `join=False` call |
| `operators` | Defines the operators of `call`, `notify` and `join` |
| `traced` | Stands in for those three while Dynamo traces |
| `pure_run`, `pure`, `traced_pure` | Run a `pure_callback`; give it its rules; trace it |
| `queuing` | Refuses work that another tracer would lose, and readies torch for a GPU's calls |
| `weights`, `host_module`, `on_host` | Share a module's weights; run it on the host; `OnHost` |
"""

"""From Dynamo's graph to ATen graphs. Every private name of torch's that braze uses is in here."""

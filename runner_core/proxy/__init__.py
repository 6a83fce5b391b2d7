"""An OpenAI-compatible proxy in front of prefill and decode servers.

A completion goes through these modules:

- `app` routes it, and `body` checks it and splits it into one request for each choice.
- `exchange` runs the choices concurrently, and joins their answers.
- `relay` takes one choice to a prefill server and then to a decode server, and resumes it after a hand-back.
- `attempts` retries on other servers. `upstream` picks and calls servers, and `probe` watches their health.
- `transcript` removes what a resumed stream repeats, and `reply` writes to the client.

`passthrough` handles the requests that a single server answers.
"""

"""The `jaxspec serve` command. `docs/server.md` is its manual.

`process` listens, and stops on a signal or when the engine fails. `app` has the routes and checks the API key.
`completions` answers the two routes that generate, with `jaxspec.protocol`. `bodies` reads requests and writes errors.
"""

"""OpenAI's requests and responses, as the server and the batch job both read and write them.

`body` reads a request's body into a `Request` for each prompt, using `fields` and `structured_fields`.
`response` writes the outputs whole or as a stream, using `choices`.
"""

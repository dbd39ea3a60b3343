"""Extracts a record from each note as JSON that follows a schema. Usage: python examples/extract.py [MODEL]"""

import json
import sys

from jaxspec import LLM, SamplingParams, StructuredOutputsParams

NOTES = [
    "Maria Lindqvist, 34, works as a nurse in Uppsala and has a driving licence.",
    "Kwame Mensah is a software engineer from Accra. He is 41 and has no driving licence.",
    "At 27, Yuki Tanaka is already a head chef in Osaka. She has a driving licence.",
    "Our new carpenter is Pedro Alvarez. He lives in Valencia, is 52, and has a driving licence.",
    "Amira Haddad teaches in Beirut. The teacher, 45, never got a driving licence.",
    "Tom Baker (19) is a student in Leeds, without a driving licence.",
]
PROPERTIES = {
    "full_name": {"type": "string", "maxLength": 40},
    "age_in_years": {"type": "integer", "minimum": 0, "maximum": 130},
    "occupation": {"type": "string", "maxLength": 40},
    "city": {"type": "string", "maxLength": 40},
    "has_driving_licence": {"type": "boolean"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
# The model does not see the schema, so the prompt has to say what is wanted.
chats = [[{"role": "user", "content": f"{note}\n\nDescribe this person in JSON."}] for note in NOTES]
params = SamplingParams(temperature=0, max_tokens=200, structured_outputs=StructuredOutputsParams(json=SCHEMA))

# No drafter model is needed: the keys are drafted from the schema, and the values are looked up in the note.
with LLM(model, speculative_config={"method": "ngram", "num_speculative_tokens": 3}) as llm:
    outputs = llm.chat(chats, params)

for output in outputs:
    reply = output.outputs[0]
    print(json.loads(reply.content) if reply.content and reply.finish_reason == "stop" else f"Cut off: {reply.text!r}")
rounds = [output.metrics.speculative_decoding for output in outputs]
accepted, steps = sum(each.num_accepted_draft_tokens for each in rounds), sum(each.num_spec_steps for each in rounds)
print(f"{1 + accepted / steps:.2f} tokens per step")

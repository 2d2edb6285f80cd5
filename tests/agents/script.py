"""What the scripted model says, and when. An answer needs its evidence to be in the prompt."""

from agents.checkpoint import call

GREET, GREETED = "Greet the wren.", "Good morning, wren."
REPEAT, REPEATED = "Greet it once more.", "Good morning again."
READ, NOTES, READ_IT = "Open the bird notes.", "The heron left at dawn.", "I have read the notes."
COUNT, COUNTED = "Count the wrens.", "There are 42 wrens."
LOOK, SAW = "Look at the red picture.", "I have seen the picture."
SURVEY, SUMMARY, RECOVERED = "Survey the birds.", "Many birds were surveyed.", "The survey is over."


def rules(client):
    def mcp(when, tool, bird):
        name = client.mcp_prefix + tool
        return [
            (f"{when} and {name!r} in offered", call(name, bird=bird)),
            # Claude Code offers an MCP tool only once the model has looked it up.
            (
                f"{when} and 'ToolSearch' in offered and turns == 0",
                call("ToolSearch", query=f"select:{name}"),
            ),
            (f"{when} and 'ToolSearch' in offered and {name!r} in all", call(name, bird=bird)),
        ]

    return [
        # The survey goes on until the agent has replaced it with a summary.
        (f"{SUMMARY!r} in all", RECOVERED),
        (f"{SURVEY!r} in all and {SURVEY!r} not in new and 'summar' in new | lower", SUMMARY),
        # OpenCode sends what is to be summarized as one message, with no tools.
        ("not offered and 'Field notes.' in new", SUMMARY),
        # An agent stops a model that repeats one call.
        *mcp(f"{SURVEY!r} in all and turns is even", "survey", "wren"),
        *mcp(f"{SURVEY!r} in all", "survey", "lark"),
        ("'Counted 42 of the wren.' in new", COUNTED),
        *mcp(f"{COUNT!r} in all and turns < 2", "count", "wren"),
        (f"{NOTES!r} in new", READ_IT),
        (f"{READ!r} in new", client.read_notes),
        ("'<|image_pad|>' in new", SAW),
        (f"{LOOK!r} in new", client.view_image),
        (f"{REPEAT!r} in new and {GREETED!r} in all", REPEATED),
        (f"{GREET!r} in new", GREETED),
        ("true", "The script has no line for this."),
    ]

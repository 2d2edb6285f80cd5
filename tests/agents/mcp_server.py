"""An MCP server on standard input and output, with two tools."""

import json
import sys

SCHEMA = {"type": "object", "properties": {"bird": {"type": "string"}}, "required": ["bird"]}
TOOLS = {
    "count": lambda bird: f"Counted 42 of the {bird}.",
    # Short enough that no agent truncates it.
    "survey": lambda bird: "Field notes. " + f"A {bird} sat on the fence. " * 300,
}


def answer(method, params):
    if method == "initialize":
        return {
            "protocolVersion": params["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "birds", "version": "1"},
        }
    if method == "tools/list":
        shared = {"inputSchema": SCHEMA, "annotations": {"readOnlyHint": True}}
        return {"tools": [{"name": name, "description": "Birds."} | shared for name in TOOLS]}
    if method == "tools/call":
        return {"content": [{"type": "text", "text": TOOLS[params["name"]](**params["arguments"])}]}
    return {}


for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        result = answer(request["method"], request.get("params"))
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)

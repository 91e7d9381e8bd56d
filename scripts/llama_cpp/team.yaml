# yaml-language-server: $schema=../../docs/team.schema.json
model:
  name: llamacpp:smollm2
  retries: 0 # A retry would hide a request that the server failed.
agents:
  clerk:
    tools: [stock]
    temperature: 0
    max_tokens: 64
    max_turns: 3
tools:
  stock:
    description: Count an item in stock.
    parameters:
      type: object
      properties: {item: {type: string, enum: [rope, lamp, map, tent]}}
      required: [item]
      additionalProperties: false
    # It answers only if the expected arguments reach it.
    command: [sh, -c, 'grep -q "\"item\": *\"tent\"" && printf "47 left"']

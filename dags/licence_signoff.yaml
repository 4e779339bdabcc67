# Reads the licence that each package declares, and asks for one sign-off on the lot.
name: licence_signoff
input_schema:
  type: object
  properties:
    packages: {type: array, items: {type: string}}
  required: [packages]
state_schema:
  type: object
  properties:
    declared: {type: array, reducer: wf.std.append, default: []}
    signed_by: {type: string}
output_schema:
  type: object
  properties: {declared: {}, signed_by: {}}
outcomes: [ok, refused]
start: each
nodes:
  - id: each
    type: foreach
    over: input.packages
    as: package
    mode: concurrent
    concurrent: {max_active: 4}
  - id: read
    type: node
    node: read_metadata
    input: [{target: package, path: context.package}]
    output: [{source: ., target: state.declared}]
  - id: signoff
    type: interrupt
    kind: signoff
    request: [{target: packages, path: input.packages}, {target: declared, path: state.declared}]
    resume: [{source: name, target: state.signed_by}]
    resume_schema: {type: object, properties: {name: {type: string}}, required: [name]}
    outcomes: [signed, refused]
  - {id: refuse, type: end, outcome: refused}
edges:
  - {from: each, outcome: loop, to: read}
  - {from: read, outcome: ok, to: each}
  - {from: each, outcome: done, to: signoff}
  - {from: signoff, outcome: signed, to: __end__}
  - {from: signoff, outcome: refused, to: refuse}

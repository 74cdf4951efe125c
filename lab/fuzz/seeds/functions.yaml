heat_template_version: wallaby
parameters:
  p: {type: json, default: {a: [1, 2], b: x}}
  l: {type: comma_delimited_list, default: "a,b"}
  n: {type: number, default: 2, constraints: [{range: {min: 1, max: 3}}, {modulo: {step: 2, offset: 0}}]}
conditions:
  c: {and: [{equals: [{get_param: n}, 2]}, {not: {or: [false, {contains: [a, {get_param: l}]}]}}]}
resources:
  r: {type: OS::Heat::RandomString, properties: {length: 8}}
  v: {type: OS::Heat::Value, properties: {value: {get_param: [p, a, 1]}}}
  g: {type: OS::Heat::ResourceGroup, properties: {count: 2, resource_def: {type: OS::Nova::Server, properties: {name: s%index%}}}}
outputs:
  a: {value: {list_join: [",", {str_split: [",", "a,b"]}, {list_concat_unique: [[a], [a, b]]}]}}
  b: {value: {str_replace: {template: $a $b, params: {$a: {get_attr: [r, value]}, $b: {get_resource: v}}}}}
  c: {value: {repeat: {for_each: {"%x%": [1, 2], "%y%": {get_param: l}}, template: {k%x%: "%y%"}}}}
  d: {value: {map_replace: [{map_merge: [{a: 1}, {b: 2}]}, {keys: {a: c}, values: {2: 3}}]}}
  e: {value: {if: [c, {digest: [sha256, a]}, {filter: [[1], [1, 2]]}]}}
  f: {value: {make_url: {scheme: http, host: a, port: 80, path: /b, query: {c: d}}}}
  g: {value: [{get_attr: [g, first_address]}, {str_split: [",", "a,b", 1]}]}

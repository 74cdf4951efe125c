description: |
  Runs an Ansible role or playbook on the node itself, with ansible-core.
  Ansible runs when its folder or its variables have changed. Removing the step does not take back what Ansible did.

params:
  folder:
    description: "The folder with the roles or the playbook, relative to the stack file. The node gets all of it"
  role:
    default: null
    pattern: '\w[\w./-]*'
    description: "The role to run, from `folder` or from `roles` in it. Give this or `playbook`"
  playbook:
    default: null
    pattern: '[^/].*'
    description: "The playbook to run, relative to `folder`"
  vars:
    type: map
    yes_and_no: true
    default: {}
    description: "Ansible's extra variables. They may hold secrets. Ansible never reads their text as a template"
  groups:
    type: list
    items: {pattern: '\w[\w.-]*'}
    default: []
    description: "The inventory groups that the node is in, for a play's `hosts` and for `group_vars`"
  tags:
    type: list
    items: {pattern: '[^,]+'}
    default: []
    description: Run only the tasks with these tags
  skip_tags:
    type: list
    items: {pattern: '[^,]+'}
    default: []
    description: Leave out the tasks with these tags
  name:
    default: null
    pattern: '\w[\w.-]*'
    description: "Names the step's folder on the node. Give it if two steps run the same role or playbook on one node"

vars:
  target: >-
    {{ fail('give either `role` or `playbook`') if (params.role is none) == (params.playbook is none)
       else params.playbook if params.role is none else params.role }}
  home: >-
    /var/lib/stoker-ansible/{{ params.name if params.name is not none
                               else (params.folder ~ '/' ~ vars.target) | regex_replace('[^A-Za-z0-9_.-]+', '-') | trim('.-') }}

packages: [ansible-core]

# No file restarts the services of a step that needs this one: only Ansible knows whether it has changed anything.
# For the same reason, the script's settings are in a file and not in `env`.
files:
  "{{ vars.home }}": {directory: true, mode: "0700"}
  "{{ vars.home }}/project": {source: "{{ params.folder }}", on_change: none}
  # Ansible looks for roles, plugins and `group_vars` beside the playbook.
  "{{ vars.home }}/project/.stoker-role.json":
    when: params.role is not none
    content: "{{ [{'name': params.role, 'hosts': 'all', 'roles': [params.role]}] | to_nice_json }}\n"
    on_change: none
  "{{ vars.home }}/inventory.json": {template: inventory.json.j2, on_change: none}
  "{{ vars.home }}/vars.json": {template: vars.json.j2, mode: "0600", on_change: none}
  "{{ vars.home }}/settings":
    env:
      PLAYBOOK: "{{ params.playbook if params.role is none else '.stoker-role.json' }}"
      TAGS: "{{ params.tags | join(',') }}"
      SKIP_TAGS: "{{ params.skip_tags | join(',') }}"
    on_change: none

env: {STEP_FOLDER: "{{ vars.home }}"}
script: run.sh

outputs: [last_change]

# Handlers restart services that Stoker does not know of, so every update takes a slot in the batch.
rollout: {batch: 25%}

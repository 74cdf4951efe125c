description: |
  Enables and starts installed units in order, and proves that they stay up.
  Give the step `needs` on the steps that configure them, so that a change there restarts them.

params:
  services:
    type: list
    items: {pattern: '[A-Za-z0-9:_\\][A-Za-z0-9:_.\\@-]*'}
    description: The units, in the order in which they start

services: "{{ params.services }}"

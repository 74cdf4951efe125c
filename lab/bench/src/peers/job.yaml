- hosts: all
  gather_facts: false
  tasks:
    - ansible.builtin.copy: {src: params, dest: /etc/job/params}
    - ansible.builtin.script: {cmd: configure, creates: /etc/job/servers}
    - ansible.builtin.copy: {src: proxy, dest: /etc/job/proxy}
    - ansible.builtin.copy: {src: job.service, dest: /etc/systemd/system/job.service}
      register: written
    - ansible.builtin.systemd_service: {name: job, enabled: true, state: started, daemon_reload: "{{ written is changed }}"}

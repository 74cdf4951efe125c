members: {type: hosts, min: 1, description: The etcd v3 servers}
port: {type: integer, default: 2379, min: 1, max: 65535, description: Their client port}
tls: {type: boolean, default: false, description: Whether to use TLS with a client certificate. Its files must be on the node}
ca_file: {default: /var/lib/etcd/ca.pem, pattern: '/[\w./-]+', description: The authority's certificate}
cert_file: {default: /var/lib/etcd/etcd-client.pem, pattern: '/[\w./-]+', description: The client's certificate}
key_file: {default: /var/lib/etcd/etcd-client.pem, pattern: '/[\w./-]+', description: The client's key}

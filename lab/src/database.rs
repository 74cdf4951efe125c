//! Debian's PostgreSQL on a machine of a lab. It takes connections only with TLS and a password.

use std::path::Path;

use crate::image;
use crate::machine::Machine;
use crate::site::Site;

/// With characters that a URL or a shell would take for its own.
pub const PASSWORD: &str = "p@ss w:rd/%26&";

/// On the database's machine, and on each controller's.
pub const CERTIFICATE: &str = "/etc/database.crt";

const SET_UP: &str = r#"
    cd /etc/postgresql/*/main
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=database -days 30 -keyout key -out /etc/database.crt \
        -addext basicConstraints=critical,CA:FALSE -addext "subjectAltName=IP:$ADDRESS" 2>/dev/null
    chown postgres key
    printf "listen_addresses = '*'\nssl = on\nssl_cert_file = '/etc/database.crt'\nssl_key_file = '$PWD/key'\n" >conf.d/lab.conf
    echo 'hostssl all stoker all scram-sha-256' >>pg_hba.conf
    systemctl --quiet enable postgresql
    systemctl daemon-reload
    systemctl start "postgresql@$(ls /etc/postgresql)-main"
"#;

#[derive(Clone)]
pub struct Database {
    pub machine: Machine,
}

impl Database {
    /// It has the user `stoker`, who owns an empty database of that name.
    pub fn boot(site: &Site) -> anyhow::Result<Self> {
        let machine = Machine::build(site, "database", 3, &image::ensure()?, Vec::new())?;
        machine.power_on().and_then(|()| machine.await_boot())?;
        machine.sh(&format!("ADDRESS={}{SET_UP}", machine.address))?;
        let database = Self { machine };
        database.psql("postgres", &format!("CREATE USER stoker PASSWORD '{PASSWORD}'"))?;
        database.create("stoker").map(|()| database)
    }

    /// Boots a streaming replica, whose commits the primary waits for. It has a certificate of its own.
    pub fn add_standby(&self, site: &Site) -> anyhow::Result<Self> {
        let machine = Machine::build(site, "standby", 9, &image::ensure()?, Vec::new())?;
        machine.power_on().and_then(|()| machine.await_boot())?;
        machine.sh(&format!("ADDRESS={}{SET_UP}", machine.address))?;
        let standby = Self { machine };
        standby.systemctl("stop")?;
        let allow = format!("host replication postgres {}/32 trust", standby.machine.address);
        self.machine.sh(&format!("cd /etc/postgresql/*/main; echo '{allow}' >>pg_hba.conf"))?;
        self.systemctl("reload")?;
        let copy = format!(
            "pg_basebackup --host {} --pgdata main --write-recovery-conf --checkpoint fast",
            self.machine.address
        );
        standby.machine.sh(&format!("cd /var/lib/postgresql/*/; rm -r main; runuser -u postgres -- {copy}"))?;
        standby.systemctl("start")?;
        self.psql("postgres", "ALTER SYSTEM SET synchronous_standby_names = '*'")?;
        self.systemctl("reload").map(|()| standby)
    }

    pub fn create(&self, name: &str) -> anyhow::Result<()> {
        self.psql("postgres", &format!("CREATE DATABASE {name} OWNER stoker ENCODING UTF8 TEMPLATE template0"))
            .map(drop)
    }

    /// `certificate` is where the one who dials has [`CERTIFICATE`].
    pub fn url(&self, name: &str, certificate: &Path) -> String {
        format!("postgres://stoker@{}/{name}?sslrootcert={}", self.machine.address, certificate.display())
    }

    /// For a program on the host.
    pub fn url_for_host(&self, name: &str) -> String {
        self.url(name, &self.machine.on_disk(CERTIFICATE))
    }

    /// As the superuser.
    pub fn psql(&self, name: &str, statement: &str) -> anyhow::Result<String> {
        let arguments = [
            "runuser",
            "-u",
            "postgres",
            "--",
            "env",
            "--chdir=/",
            "psql",
            "--quiet",
            "-At",
            name,
            "--command",
            statement,
        ];
        crate::command::output(&mut self.machine.command(&arguments)?)
    }

    /// Such as `restart`. PostgreSQL 15 can hang if it is stopped while it recovers from a crash, so that is waited out.
    pub fn systemctl(&self, verb: &str) -> anyhow::Result<()> {
        self.machine.sh(&format!("while pg_isready | grep -q rejecting; do sleep 0.1; done; systemctl reset-failed; systemctl {verb} postgresql@$(ls /etc/postgresql)-main"))
            .map(drop)
    }
}

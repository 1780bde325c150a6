//! The ways in which the usual programs are run as a server and its client.

use super::{Job, Output, Port, Release, Sandbox, compile};

impl Sandbox {
    /// Runs `server` and, once that listens on the TCP port, `client`. Both must succeed.
    pub fn pair(&self, server: &str, client: &str, port: &Port) -> [Output; 2] {
        meet(self.run(server), self.run(client), port)
    }

    /// The same for a program that takes its port after `-p`, and as a client its server's name.
    pub fn both_sides(&self, command: &str) -> [Output; 2] {
        let port = Port::free();
        let server = format!("{command} -p {port}");
        self.pair(&server, &format!("{server} localhost"), &port)
    }

    /// Runs a pingpong or perftest between a server and a client that each have their own options.
    /// A stock driver is that of `release`.
    ///
    /// `IPV4` in the command stands for the index of each side's RoCE v2 GID of IPv4.
    pub fn exchange(&self, release: Release, sides: [&str; 2], command: &str) {
        let port = Port::free();
        let [server, client] = sides.map(|options| {
            let has_v1 = ["mlx5", "bnxt_re", "qedr"].iter().any(|nic| options.contains(nic));
            let command = command.replace("IPV4", if has_v1 { "3" } else { "1" });
            let job = self.run_with(options, &format!("{command} -n 200 -p {port}"));
            if options.contains("stock") {
                job.env("LD_LIBRARY_PATH", release.libraries())
            } else {
                job
            }
        });
        let [server, client] = meet(server, client.arg("localhost"), &port);
        server.assert_unremarked();
        client.assert_unremarked().assert_prints("200 ");
    }

    /// Runs `server` and, once that listens for librdmacm's `service`, `client`. Both must succeed.
    pub fn served(&self, service: &str, server: &str, client: &str) -> [Output; 2] {
        let server = self.install(compile("listening")).run(server).spawn();
        self.run("listening").env("SERVICE", service).succeeds();
        let client = self.run(client).succeeds();
        [server.succeeds(), client]
    }

    /// Runs `ucx_perftest`, held to these transports, and checks that UCX has no complaint.
    pub fn ucx_perftest(&self, transports: &str, options: &str) {
        let outputs = self.both_sides(&format!("env UCX_TLS={transports} ucx_perftest {options}"));
        outputs[1].assert_prints("Final:");
        for output in outputs {
            assert!(!output.stdout.contains("UCX  "), "UCX logged a warning or an error");
            output.assert_unremarked();
        }
    }
}

/// Starts `server` and, once that listens on the TCP port, `client`. Both must succeed.
pub fn meet(server: Job<'_>, client: Job<'_>, port: &Port) -> [Output; 2] {
    let mut server = server.spawn();
    server.wait_for_port(port);
    let client = client.succeeds();
    [server.succeeds(), client]
}

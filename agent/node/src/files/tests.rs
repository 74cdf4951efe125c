use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};

use stoker_model::step::{Block, File, Form, Step};

use super::*;
use crate::state::StateDir;

struct Disk {
    root: tempfile::TempDir,
    state: StateDir,
    ledger: Ledger,
}

impl Disk {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let state = StateDir::new(root.path().join("state"));
        state.create().unwrap();
        Self { root, state, ledger: Ledger::default() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    fn mode(&self, name: &str) -> u32 {
        fs::metadata(self.path(name)).unwrap().mode() & 0o7777
    }

    fn put(&mut self, name: &str, form: Form, mode: Option<u32>) -> anyhow::Result<()> {
        let file = File { path: self.path(name).to_str().unwrap().into(), form, mode, ..File::default() };
        let step = Step { files: vec![file], ..Step::default() };
        let wanted = wanted(&StepKey::new("stack", name), &step, &self.ledger).remove(0);
        remember_original(&wanted, &mut self.ledger, &self.state)?;
        write(&wanted, &Labels::default(), &mut Batch::for_paths(1), &mut self.ledger, &self.state)?;
        assert!(matches(&wanted, &self.ledger, &mut Digests::default()));
        self.ledger.step(&StepKey::new("stack", name)).paths = vec![wanted.into_owned_path()];
        Ok(())
    }

    fn release(&mut self, name: &str) {
        let owned = self.ledger.step(&StepKey::new("stack", name)).paths.remove(0);
        release(&owned, &mut Batch::for_paths(1), &mut self.ledger, &self.state).unwrap();
        for copy in forget_originals(&mut self.ledger, &self.state) {
            stoker_io::durable::found(std::fs::remove_file(copy)).unwrap();
        }
    }
}

fn content(text: &str) -> Form {
    Form::Content(text.into())
}

#[test]
fn a_replaced_file_keeps_its_mode_unless_one_is_declared() {
    let mut disk = Disk::new();
    fs::write(disk.path("f"), "old").unwrap();
    fs::set_permissions(disk.path("f"), Permissions::from_mode(0o640)).unwrap();
    disk.put("f", content("new"), None).unwrap();
    assert_eq!(disk.mode("f"), 0o640);
    disk.put("f", content("new"), Some(0o400)).unwrap();
    assert_eq!(disk.mode("f"), 0o400);
    disk.put("f", content("new"), None).unwrap();
    assert_eq!(disk.mode("f"), 0o640);
}

#[test]
fn releasing_brings_back_the_original_and_removes_made_folders() {
    let mut disk = Disk::new();
    fs::write(disk.path("f"), "old").unwrap();
    symlink("f", disk.path("link")).unwrap();
    disk.put("f", Form::Absent, None).unwrap();
    disk.put("link", content("no link"), None).unwrap();
    disk.put("a/b/c", content("deep"), None).unwrap();
    for name in ["f", "link", "a/b/c"] {
        disk.release(name);
    }
    assert_eq!(fs::read_to_string(disk.path("f")).unwrap(), "old");
    assert_eq!(fs::read_link(disk.path("link")).unwrap(), Path::new("f"));
    assert!(!disk.path("a").exists());
    assert_eq!(fs::read_dir(disk.state.originals()).unwrap().count(), 0);
}

#[test]
fn a_folder_with_foreign_files_is_never_deleted() {
    let mut disk = Disk::new();
    disk.put("data", Form::Directory, None).unwrap();
    fs::write(disk.path("data/precious"), "x").unwrap();
    assert!(disk.put("data", Form::Absent, None).is_err());
    assert!(disk.put("data", content("a file"), None).is_err());
    disk.release("data");
    assert!(disk.path("data/precious").exists());
}

#[test]
fn a_block_leaves_a_file_without_a_last_newline_as_it_was() {
    let mut disk = Disk::new();
    fs::write(disk.path("hosts"), "open line").unwrap();
    disk.put("hosts", Form::Block(Block { marker: "m".into(), comment: "#".into(), text: "mine".into() }), None)
        .unwrap();
    assert_eq!(fs::read_to_string(disk.path("hosts")).unwrap(), "open line\n# BEGIN stoker m\nmine\n# END stoker m\n");
    disk.release("hosts");
    assert_eq!(fs::read_to_string(disk.path("hosts")).unwrap(), "open line");
}

#[test]
fn another_users_link_does_not_redirect_a_write() {
    let mut disk = Disk::new();
    fs::create_dir(disk.path("protected")).unwrap();
    symlink("protected", disk.path("planted")).unwrap();
    disk.put("planted/own", content("through the owner's own link"), None).unwrap();
    lchown(disk.path("planted"), Some(12345), None).expect("this test must run as root");
    let error = disk.put("planted/f", content("x"), None).unwrap_err();
    assert!(error.to_string().contains("a link made by user 12345"), "{error}");
    assert!(!disk.path("protected/f").exists());
}

#[test]
fn a_block_takes_its_mode_along_while_another_stays() {
    let mut disk = Disk::new();
    fs::write(disk.path("f"), "").unwrap();
    fs::set_permissions(disk.path("f"), Permissions::from_mode(0o644)).unwrap();
    let block = |marker: &str| Form::Block(Block { marker: marker.into(), comment: "#".into(), text: String::new() });
    disk.put("f", block("public"), None).unwrap();
    let public = disk.ledger.steps.remove(&StepKey::new("stack", "f")).unwrap();
    disk.ledger.steps.insert(StepKey::new("other", "f"), public);
    disk.put("f", block("private"), Some(0o600)).unwrap();
    disk.release("f");
    assert_eq!(disk.mode("f"), 0o644);
}

//! What only a shared database has.

use super::*;

#[tokio::test]
async fn of_controllers_that_start_together_all_open_the_database_and_one_gets_the_lease() {
    let place = Place::lab("together");
    let database = place.empty("new");
    let start = async |name: &str| {
        open(&database).await.candidate(controller(name)).unwrap().call_in(None).await.unwrap().is_own
    };
    let own = futures_util::future::join_all(["a", "b", "c", "d", "e"].map(start)).await;
    assert_eq!(own.into_iter().filter(|own| *own).count(), 1);
    assert!(Store::open(&database, seal(), b"another pin").await.is_err());
}

#[tokio::test]
async fn every_write_is_fenced_and_a_transaction_that_was_left_open_holds_no_successor_up() {
    let place = Place::lab("fenced");
    let database = place.empty("shared");
    let old = open(&database).await;
    let new = open(&database).await;
    let [mut first, mut second] =
        [(&old, "a"), (&new, "b")].map(|(store, name)| store.candidate(controller(name)).unwrap());
    let term = first.call_in(None).await.unwrap().term;
    assert!(!second.call_in(None).await.unwrap().is_own);
    let is_fenced = async |store: &Store| {
        let writes = [
            store.commit(&run(1, "s", "a", true)).await,
            upload(store, blob(b"x"), 0, b"x").await,
            store.drop_blob("x").await,
            store.prune_runs().await,
            store.prune_events().await,
            store.prune_blobs(0).await,
        ];
        writes.iter().all(|write| write.as_ref().is_err_and(|error| StoreError::of(error) == Some(StoreError::Deposed)))
    };
    assert!(is_fenced(&new).await);

    let mut frozen = old.begin().await.unwrap();
    query("INSERT INTO stacks VALUES ('s', '')").execute(&mut *frozen).await.unwrap();
    assert!(first.call_in(Some(term)).await.unwrap().is_own);
    query("UPDATE lease SET expires_at = 0").execute(&new.writer()).await.unwrap();
    assert_eq!(second.call_in(None).await.map(|roll| (roll.is_own, roll.term)).unwrap(), (true, term + 1));
    assert!(frozen.commit().await.is_err() && first.call_in(Some(term)).await.is_err());
    assert!(!first.call_in(Some(term)).await.unwrap().is_own && is_fenced(&old).await);
    new.commit(&run(2, "s", "a", true)).await.unwrap();
    assert_eq!([rows(&new, "runs").await, rows(&new, "stacks").await], [1, 0]);
}

#[tokio::test]
async fn a_holder_whose_terms_keep_breaking_off_lets_another_go_first() {
    let place = Place::lab("probation");
    let database = place.empty("shared");
    let store = open(&database).await;
    let mut failing = store.candidate(controller("a")).unwrap();
    let mut other = open(&database).await.candidate(controller("b")).unwrap();
    for taken in [true, true, false] {
        assert_eq!(failing.call_in(None).await.unwrap().is_own, taken);
    }
    let just_ended = "UPDATE lease SET expires_at = EXTRACT(EPOCH FROM clock_timestamp()) * 1000 - 1";
    query(just_ended).execute(&store.writer()).await.unwrap();
    assert!(other.call_in(None).await.unwrap().is_own);
}

#[tokio::test]
async fn a_restore_can_be_tried_again_until_the_database_has_served_and_drops_no_other_programs_tables() {
    let place = Place::lab("restore");
    let (database, load) =
        (place.empty("new"), async |database| Store::load(database, seal(), 1, std::iter::empty()).await);
    for _ in 0..2 {
        load(&database).await.unwrap();
        open(&database).await;
    }
    open(&database).await.candidate(controller("a")).unwrap().call_in(None).await.unwrap();
    assert!(load(&database).await.unwrap_err().to_string().contains("has been in use"));

    let (other, Place::Lab(server, _)) = (place.empty("other"), &place) else { unreachable!() };
    server.psql("other", "SET ROLE stoker; CREATE TABLE nodes AS SELECT 7").unwrap();
    assert!(load(&other).await.is_err() && load(&other).await.is_err());
    assert_eq!(server.psql("other", "TABLE nodes").unwrap(), "7\n");
}

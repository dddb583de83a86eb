package pgstore_test

import (
	"crypto/rand"
	"database/sql"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/ext/pgstore"
)

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want an error with %q", err, text)
	}
}

func TestServersMigrateAtOnce(t *testing.T) {
	onEachDriver(t, func(t *testing.T, s *site, open opener) {
		s.exec(`DROP TABLE idempotency_records`)
		const servers = 4
		store := open(t, s.url, servers).store
		// Holding the lock makes every server find no table before any can create it.
		gate := s.begin(`SELECT pg_advisory_xact_lock(hashtext('idempotency schema'))`)
		var group sync.WaitGroup
		for range servers {
			group.Go(func() {
				if err := store.Migrate(t.Context()); err != nil {
					t.Error(err)
				}
			})
		}
		s.await(`SELECT count(*) - 3 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'`)
		must(t, gate.Commit(t.Context()))
		group.Wait()

		put(t, store, "name", nil, first)
		must(t, store.Migrate(t.Context()))
		s.want(`SELECT count(*) FROM idempotency_records`, 1)
		s.want(`SELECT count(*) FROM pg_indexes WHERE tablename = 'idempotency_records'`, 2)
	})
}

func TestThePrintedSchemaWorks(t *testing.T) {
	t.Parallel()
	s := emptySite(t)
	s.exec(`CREATE SCHEMA billing`)
	for typed, table := range map[string]string{" Billing.Keys\n": "billing.keys", "order": `"order"`} {
		schema, err := pgstore.Schema(pgstore.WithTable(typed))
		must(t, err)
		s.exec(schema)
		store := pgstore.New(s.admin, pgstore.WithTable(typed))
		must(t, store.Migrate(t.Context()))
		put(t, store, "name", nil, first)
		s.want(`SELECT count(*) FROM `+table, 1)
	}
}

func TestTheManualShowsTheSchema(t *testing.T) {
	t.Parallel()
	schema, err := pgstore.Schema()
	must(t, err)
	manual, err := os.ReadFile("../../docs/postgres.md")
	must(t, err)
	if !strings.Contains(string(manual), schema) {
		t.Errorf("the manual lacks:\n%s", schema)
	}
}

func TestCheckNamesTheFault(t *testing.T) {
	onEachDriver(t, func(t *testing.T, s *site, open opener) {
		check := func(settings string) error { return open(t, s.url+settings, 1).store.Check(t.Context()) }
		must(t, check(""))
		wantError(t, check("&default_transaction_read_only=on"), "read-only")
		wantError(t, check("&search_path=elsewhere"), "call Migrate")

		role := "role_" + strings.ToLower(rand.Text())
		s.exec(`CREATE ROLE ` + role + `; GRANT SELECT, INSERT ON idempotency_records TO ` + role)
		wantError(t, check("&role="+role), "lacks UPDATE, DELETE")
		s.exec(`GRANT UPDATE, DELETE ON idempotency_records TO ` + role)
		must(t, open(t, s.url+"&role="+role, 1).store.Migrate(t.Context()))

		// This function stands in for the built-in one, as a standby would answer.
		s.exec(`CREATE FUNCTION public.pg_is_in_recovery() RETURNS boolean LANGUAGE sql AS 'SELECT true'`)
		standby := open(t, s.url+"&search_path=public,pg_catalog", 1).store
		wantError(t, standby.Check(t.Context()), "standby")
		_, err := standby.Get(t.Context(), "name")
		wantError(t, err, "standby")

		s.exec(`COMMENT ON TABLE idempotency_records IS 'idempotency schema 2'`)
		wantError(t, check(""), "another release")
		wantError(t, pgstore.New(s.admin, pgstore.WithTable("effects")).Migrate(t.Context()), "another program")
	})
}

func TestBadSettingsAreRefused(t *testing.T) {
	t.Parallel()
	refused := func(store *pgstore.Store, text string) {
		t.Helper()
		_, err := idempotency.New(store, idempotency.GlobalScope())
		wantError(t, err, text)
		wantError(t, store.Migrate(t.Context()), text)
		_, _, err = store.Swap(t.Context(), "name", nil, first, 1)
		wantError(t, err, text)
	}
	refused(pgstore.New(nil), "database is nil")
	refused(pgstore.NewSQL(nil), "database is nil")
	for _, table := range []string{"", "a.b.c", "1st", `"keys"`, "it's", "a b", "a$$b", strings.Repeat("x", 64)} {
		refused(pgstore.New(new(pgxpool.Pool), pgstore.WithTable(table)), "must be name or schema.name")
		refused(pgstore.NewSQL(new(sql.DB), pgstore.WithTable(table)), "must be name or schema.name")
		_, err := pgstore.Schema(pgstore.WithTable(table))
		wantError(t, err, "must be name or schema.name")
	}
}

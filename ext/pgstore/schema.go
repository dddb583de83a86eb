package pgstore

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
)

const (
	defaultTable = "idempotency_records"
	// schemaVersion is the table's comment, which needs no table or privilege of its own.
	schemaVersion = "idempotency schema 1"
)

const schemaSQL = `CREATE TABLE {table} (
    name       text COLLATE "C" PRIMARY KEY,
    value      bytea NOT NULL,
    expires_at timestamptz NOT NULL
);
CREATE INDEX ON {table} (expires_at);
COMMENT ON TABLE {table} IS '` + schemaVersion + `';
`

// migrateSQL is one statement, so it is atomic under any driver. The first test
// spares a role that may not create tables. It can miss a table that was made
// during the wait for the lock; hence the handler.
const migrateSQL = `DO $$ BEGIN
IF to_regclass('{table}') IS NULL THEN
	PERFORM pg_advisory_xact_lock(hashtext('idempotency schema'));
	` + schemaSQL + `
END IF;
EXCEPTION WHEN duplicate_table THEN NULL;
END $$`

const checkSQL = `
SELECT pg_is_in_recovery(), current_setting('transaction_read_only')::boolean, t IS NOT NULL,
	coalesce(obj_description(t, 'pg_class'), ''),
	(SELECT coalesce(string_agg(p, ', '), '') FROM unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) p
		WHERE NOT has_table_privilege(t, p))
FROM to_regclass($1::text) t`

var (
	tableForm  = regexp.MustCompile(`^([A-Za-z_]\w{0,62}\.)?[A-Za-z_]\w{0,62}$`)
	errStandby = errors.New("pgstore: the server is a standby, whose records may be stale; connect to the primary")
)

// quoteTable quotes, so that a reserved word is a name like any other.
func quoteTable(name string) (string, error) {
	if name = strings.TrimSpace(name); !tableForm.MatchString(name) {
		return "", fmt.Errorf("pgstore: the table %.140q must be name or schema.name, each up to 63 letters, digits and underscores and not starting with a digit", name)
	}
	return `"` + strings.ReplaceAll(strings.ToLower(name), ".", `"."`) + `"`, nil
}

// Schema returns the SQL that creates the table, for a migration tool.
func Schema(options ...Option) (string, error) {
	s := newStore(nil, false, options)
	if s.invalid != nil {
		return "", s.invalid
	}
	return s.sql.schema, nil
}

// Migrate creates the table unless it exists, then runs [Store.Check]. Any
// number of servers may call it at once.
func (s *Store) Migrate(ctx context.Context) error {
	if err := s.autocommit(ctx, s.sql.migrate, nil); err != nil {
		return err
	}
	return s.Check(ctx)
}

// Check reports why the store cannot work: a standby or read-only connection, a
// table that is missing or of an unknown version, or a missing privilege.
// [idempotency.Guard.Check] calls it.
func (s *Store) Check(ctx context.Context) error {
	var standby, isReadOnly, exists bool
	var version, lacking string
	switch err := s.autocommit(ctx, checkSQL, []any{s.table}, &standby, &isReadOnly, &exists, &version, &lacking); {
	case err != nil:
		return err
	case standby:
		return errStandby
	case isReadOnly:
		return errors.New("pgstore: the connection is read-only")
	case !exists:
		return s.errNoTable()
	case version != schemaVersion:
		return fmt.Errorf("pgstore: the table %s has the comment %.80q, not %q: it belongs to another program or another release", s.table, version, schemaVersion)
	case lacking != "":
		return fmt.Errorf("pgstore: the role lacks %s on the table %s", lacking, s.table)
	}
	return nil
}

func (s *Store) errNoTable() error {
	return fmt.Errorf("pgstore: the table %s does not exist; call Migrate, or apply the SQL from Schema", s.table)
}

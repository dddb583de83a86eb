package sqlstore_test

import (
	"context"
	"database/sql"
	"errors"
	"net"
	"testing"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/ext/mysqlstore"
	"github.com/idempotency/idempotency/ext/pgstore"
	"github.com/idempotency/idempotency/internal/store/sqlstore"
	"github.com/idempotency/idempotency/internal/test/daemon"
	"github.com/idempotency/idempotency/internal/test/testmysql"
	"github.com/idempotency/idempotency/internal/test/testpb"
	"github.com/idempotency/idempotency/internal/test/testpostgres"
)

// engine is a kind of server, with the tests' SQL where the two differ.
type engine struct {
	start func(daemon.TB) string
	// driver is the database/sql driver among drivers.
	driver string
	// lockWaiters counts the statements in this database that wait for a lock.
	lockWaiters string
	// lockTable and unlockTable go on one connection.
	lockTable, unlockTable string
	// now is the clock of expires_at, and commit a commit's bytes on the wire.
	now, commit string
	// readOnly is the URL parameter of a session that cannot write.
	readOnly string
	// otherSettings are URL parameters that change how values travel.
	otherSettings []string
}

var postgres = &engine{
	start:         testpostgres.Start,
	driver:        "pgx-sql",
	lockWaiters:   `SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'`,
	lockTable:     `BEGIN; LOCK TABLE idempotency_records`,
	unlockTable:   `COMMIT`,
	now:           "now()",
	commit:        "commit\x00",
	readOnly:      "&default_transaction_read_only=on",
	otherSettings: []string{"", "&default_query_exec_mode=exec", "&default_query_exec_mode=simple_protocol"},
}

var mySQL = &engine{
	// A statement that the store fails to end outlasts any test.
	start:  func(tb daemon.TB) string { return testmysql.Start(tb) + "&innodb_lock_wait_timeout=600" },
	driver: "mysql",
	// innodb_trx is a cache that polling keeps from being refreshed, so this
	// looks for writes that have lasted a second.
	lockWaiters:   `SELECT count(*) FROM information_schema.processlist WHERE db = DATABASE() AND time >= 1 AND info LIKE '/* %'`,
	lockTable:     `LOCK TABLES idempotency_records WRITE`,
	unlockTable:   `UNLOCK TABLES`,
	now:           "UTC_TIMESTAMP(6)",
	commit:        "\x03COMMIT",
	readOnly:      "&autocommit=0",
	otherSettings: []string{"", "&interpolateParams=true&clientFoundRows=true&sql_safe_updates=1", "&charset=latin1&sql_mode=%27ANSI%27"},
}

type recordStore interface {
	idempotency.Store
	Migrate(context.Context) error
	Check(context.Context) error
	List(context.Context, func([]string) error) error
	RemoveExpired(context.Context) (int, error)
}

// database is a store and its handlers' transactions, through any driver.
type database struct {
	store    recordStore
	begin    func(context.Context) (transaction, error)
	transact func(context.Context, func(session) (*testpb.Response, error)) (*testpb.Response, error)
	sql      *sql.DB // the pool, under database/sql
	close    func()
}

type session struct {
	exec   func(ctx context.Context, statement string) error
	number func(ctx context.Context, query string) (int64, error)
	// commitAlone tries to commit without the record.
	commitAlone func(ctx context.Context) error
}

type transaction struct {
	session
	commit   func(ctx context.Context, response any) error
	rollback func()
}

type dialer = func(ctx context.Context, network, addr string) (net.Conn, error)

// driver connects with at most so many connections, or with its own default for 0.
type driver struct {
	engine  *engine
	connect func(url string, connections int, dial dialer) (database, error)
}

var drivers = map[string]driver{
	"pgx":     {postgres, connectPgx},
	"pgx-sql": {postgres, connectPgxSQL},
	"mysql":   {mySQL, connectMySQL},
}

var plainDial = new(net.Dialer).DialContext

type opener func(t *testing.T, url string, connections int) database

func (d driver) open(t *testing.T, url string, connections int) database {
	t.Helper()
	return d.openWith(t, url, connections, plainDial)
}

func (d driver) openWith(t *testing.T, url string, connections int, dial dialer) database {
	t.Helper()
	db, err := d.connect(url, connections, dial)
	must(t, err)
	t.Cleanup(db.close)
	return db
}

func connectPgx(url string, connections int, dial dialer) (database, error) {
	config, err := pgxpool.ParseConfig(url)
	if err != nil {
		return database{}, err
	}
	if config.ConnConfig.DialFunc = dial; connections > 0 {
		config.MaxConns = int32(connections)
	}
	pool, err := pgxpool.NewWithConfig(context.Background(), config)
	if err != nil {
		return database{}, err
	}
	store := pgstore.New(pool)
	return database{
		store: store,
		begin: func(ctx context.Context) (transaction, error) {
			tx, err := pool.Begin(ctx)
			return transaction{
				session:  pgxSession(tx),
				commit:   func(ctx context.Context, response any) error { return store.Commit(ctx, tx, response) },
				rollback: func() { _ = tx.Rollback(context.Background()) },
			}, err
		},
		transact: func(ctx context.Context, work func(session) (*testpb.Response, error)) (*testpb.Response, error) {
			return store.Transact(ctx, pool, func(tx pgx.Tx) (*testpb.Response, error) { return work(pgxSession(tx)) })
		},
		close: pool.Close,
	}, nil
}

func pgxSession(tx pgx.Tx) session {
	return session{
		exec: func(ctx context.Context, statement string) error { _, err := tx.Exec(ctx, statement); return err },
		number: func(ctx context.Context, query string) (n int64, err error) {
			err = tx.QueryRow(ctx, query).Scan(&n)
			return n, err
		},
		commitAlone: func(ctx context.Context) error { return tx.Commit(ctx) },
	}
}

func connectPgxSQL(url string, connections int, dial dialer) (database, error) {
	config, err := pgx.ParseConfig(url)
	if err != nil {
		return database{}, err
	}
	config.DialFunc = dial
	pool := limit(stdlib.OpenDB(*config), connections)
	store := pgstore.NewSQL(pool)
	db := onSQL(store, pool)
	db.begin = func(ctx context.Context) (transaction, error) {
		tx, err := pool.BeginTx(ctx, nil)
		return transaction{
			session:  sqlSession(tx),
			commit:   func(ctx context.Context, response any) error { return store.CommitSQL(ctx, tx, response) },
			rollback: func() { _ = tx.Rollback() },
		}, err
	}
	db.transact = func(ctx context.Context, work func(session) (*testpb.Response, error)) (*testpb.Response, error) {
		return store.TransactSQL(ctx, pool, func(tx pgstore.SQLTx) (*testpb.Response, error) { return work(sqlSession(tx)) })
	}
	return db, nil
}

func connectMySQL(dsn string, connections int, dial dialer) (database, error) {
	config, err := mysql.ParseDSN(dsn)
	if err != nil {
		return database{}, err
	}
	config.DialFunc, config.Logger = dial, new(mysql.NopLogger)
	connector, err := mysql.NewConnector(config)
	if err != nil {
		return database{}, err
	}
	pool := limit(sql.OpenDB(connector), connections)
	store := mysqlstore.New(pool)
	db := onSQL(store, pool)
	db.begin = func(ctx context.Context) (transaction, error) { return beginMySQL(ctx, store, pool) }
	db.transact = func(ctx context.Context, work func(session) (*testpb.Response, error)) (*testpb.Response, error) {
		return store.Transact(ctx, pool, func(tx mysqlstore.Tx) (*testpb.Response, error) { return work(sqlSession(tx)) })
	}
	return db, nil
}

// beginMySQL turns Transact inside out, so that a test can drive it step by step.
func beginMySQL(ctx context.Context, store *mysqlstore.Store, pool *sql.DB) (transaction, error) {
	begun, end, ended := make(chan mysqlstore.Tx), make(chan func() (any, error)), make(chan struct{})
	var result error
	go func() {
		defer close(ended)
		_, result = store.Transact(ctx, pool, func(tx mysqlstore.Tx) (any, error) {
			begun <- tx
			return (<-end)()
		})
	}()
	finish := func(response any, err error) error {
		select {
		case end <- func() (any, error) { return response, err }:
		case <-ended:
		}
		<-ended
		return result
	}
	select {
	case <-ended:
		return transaction{}, result
	case tx := <-begun:
		return transaction{
			session:  sqlSession(tx),
			commit:   func(_ context.Context, response any) error { return finish(response, nil) },
			rollback: func() { _ = finish(nil, errors.New("rolled back")) },
		}, nil
	}
}

func onSQL(store recordStore, pool *sql.DB) database {
	return database{store: store, sql: pool, close: func() { _ = pool.Close() }}
}

func limit(pool *sql.DB, connections int) *sql.DB {
	if connections > 0 {
		pool.SetMaxOpenConns(connections)
		pool.SetMaxIdleConns(connections)
	}
	return pool
}

func sqlSession(tx sqlstore.Querier) session {
	return session{
		exec: func(ctx context.Context, statement string) error {
			_, err := tx.ExecContext(ctx, statement)
			return err
		},
		number: func(ctx context.Context, query string) (n int64, err error) {
			err = tx.QueryRowContext(ctx, query).Scan(&n)
			return n, err
		},
		commitAlone: func(context.Context) error {
			if tx, ok := tx.(interface{ Commit() error }); ok {
				return tx.Commit()
			}
			return errors.New("it has no Commit")
		},
	}
}

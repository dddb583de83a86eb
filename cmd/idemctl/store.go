package main

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"log/slog"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/ext/pgstore"
)

const postgresVariable = "IDEMCTL_POSTGRES"

// storeFlags choose the store that holds the records.
type storeFlags struct {
	*redisFlags
	getenv          func(string) string
	postgres, table string
}

func declareStore(flags *flag.FlagSet, env environment) *storeFlags {
	s := &storeFlags{redisFlags: declareRedis(flags), getenv: env.getenv}
	flags.StringVar(&s.postgres, "postgres", "", "the `URL` of a PostgreSQL store, in place of -redis (default $"+postgresVariable+")")
	flags.StringVar(&s.table, "table", "", "the server's pgstore.WithTable `name`")
	return s
}

// session is a guard on an open store.
type session struct {
	guard *idempotency.Guard
	// where says which records the session sees.
	where string
	close func()
}

func (s *storeFlags) open(ctx context.Context) (*session, error) {
	if err := s.check(); err != nil {
		return nil, err
	}
	redisURL, postgresURL := s.url, s.postgres
	if redisURL == "" && postgresURL == "" {
		redisURL, postgresURL = s.getenv(redisVariable), s.getenv(postgresVariable)
	}
	switch {
	case redisURL != "" && postgresURL != "":
		return nil, usagef("both Redis and PostgreSQL are given; choose one with -redis or -postgres")
	case redisURL != "":
		return s.openRedis(ctx, redisURL)
	case postgresURL != "":
		return s.openPostgres(ctx, postgresURL)
	}
	return nil, usagef("no store is given; set -redis, -postgres, %s or %s", redisVariable, postgresVariable)
}

func (s *storeFlags) openRedis(ctx context.Context, address string) (*session, error) {
	server, err := s.connect(ctx, address)
	if err != nil {
		return nil, err
	}
	closeClient := func() { _ = server.client.Close() }
	if server.replica {
		closeClient()
		return nil, errReplica
	}
	// Whether eviction is acceptable is for the servers to decide, and for doctor to report.
	store := idempotency.NewRedisStore(server.client, idempotency.WithRedisPrefix(s.prefix), idempotency.AllowEviction())
	return s.newSession(store, fmt.Sprintf("the store is Redis %s with the prefix %q (-store-prefix)", server.label, s.prefix), closeClient)
}

func (s *storeFlags) openPostgres(ctx context.Context, address string) (*session, error) {
	u, err := parseURL("PostgreSQL", strings.TrimSpace(address))
	if err != nil {
		return nil, err
	}
	config, err := pgxpool.ParseConfig(u.String())
	if err != nil { // it quotes the URL
		return nil, usagef("the PostgreSQL URL must be postgres://user:password@host:port/database, with valid options and readable certificate files")
	}
	config.ConnConfig.ConnectTimeout = cmp.Or(config.ConnConfig.ConnectTimeout, s.timeout)
	pool, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		return nil, err
	}
	store, table := pgstore.New(pool), "the default table"
	if s.table != "" {
		store, table = pgstore.New(pool, pgstore.WithTable(s.table)), "the table "+s.table
	}
	return s.newSession(store, fmt.Sprintf("the store is %s (-table) in PostgreSQL %s%s", table, u.Host, u.Path), pool.Close)
}

func (s *storeFlags) newSession(store idempotency.Store, where string, closeStore func()) (*session, error) {
	guard, err := idempotency.New(store, idempotency.GlobalScope(),
		idempotency.WithStoreTimeout(s.timeout), idempotency.WithLogger(slog.New(slog.DiscardHandler)))
	if err != nil {
		closeStore()
		return nil, usageError{err}
	}
	return &session{guard, where, func() {
		_ = guard.Close() // it has run no call
		closeStore()
	}}, nil
}

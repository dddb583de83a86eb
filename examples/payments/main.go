// Payments shows the database as the last line of defence: a unique index, a
// status transition, a lock with a fence and a version, and a transfer that is
// committed with its record.
package main

import (
	"context"
	"crypto/rand"
	_ "embed"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/ext/pgstore"
)

//go:embed schema.sql
var schema string

const timeLimit = time.Minute

func main() {
	url := flag.String("postgres", "", "the `URL` of a PostgreSQL database, in which the example makes and then drops a schema")
	flag.Parse()
	if flag.NArg() > 0 {
		fmt.Fprintln(os.Stderr, "payments: it takes no arguments; give the database as -postgres URL")
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, os.Stdout, *url)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "payments:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, out io.Writer, url string) (err error) {
	if url = strings.TrimSpace(url); url == "" {
		return errors.New("this example needs PostgreSQL: pass -postgres URL; examples/payments/README.md shows how to start one")
	}
	ctx, cancel := context.WithTimeout(ctx, timeLimit)
	defer cancel()
	config, err := pgxpool.ParseConfig(url)
	if err != nil {
		return err
	}
	// A schema for this run alone leaves the rest of the database untouched.
	scratch := "payments_example_" + strings.ToLower(rand.Text())
	config.ConnConfig.RuntimeParams["search_path"] = scratch
	db, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		return err
	}
	defer db.Close()
	if _, err := db.Exec(ctx, "CREATE SCHEMA "+scratch+";"+schema); err != nil {
		return fmt.Errorf("create the example's tables: %w", err)
	}
	defer func() {
		ctx, cancel := context.WithTimeout(context.Background(), timeLimit)
		defer cancel()
		_, dropErr := db.Exec(ctx, "DROP SCHEMA "+scratch+" CASCADE")
		err = errors.Join(err, dropErr)
	}()
	return serveAndTell(ctx, out, db)
}

func serveAndTell(ctx context.Context, out io.Writer, db *pgxpool.Pool) error {
	recordPool, err := pgxpool.NewWithConfig(ctx, db.Config())
	if err != nil {
		return err
	}
	defer recordPool.Close()
	records := pgstore.New(recordPool)
	if err := records.Migrate(ctx); err != nil {
		return err
	}

	// The story flushes Redis, so it brings its own.
	embedded, err := miniredis.Run()
	if err != nil {
		return err
	}
	defer embedded.Close()
	embedded.ClockTTL(true)
	rdb := redis.NewClient(&redis.Options{Addr: embedded.Addr()})
	defer rdb.Close()

	s, err := startServer(ctx, rdb, db, records)
	if err != nil {
		return err
	}
	return errors.Join(tell(ctx, out, s.addr, db, embedded.FlushAll), s.stop())
}

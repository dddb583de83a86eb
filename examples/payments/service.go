package main

import (
	"errors"
	"log/slog"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/examples/payments/paymentsv1"
	"github.com/idempotency/idempotency/ext/pgstore"
)

const maxCents = 1_000_000_000_000

type service struct {
	paymentsv1.UnimplementedPaymentServiceServer
	db      *pgxpool.Pool
	records *pgstore.Store
}

func validate(cents int64, ids ...string) error {
	if cents < 1 || cents > maxCents {
		return status.Errorf(codes.InvalidArgument, "cents must be from 1 to %d", int64(maxCents))
	}
	return validateIDs(ids...)
}

func validateIDs(ids ...string) error {
	for _, id := range ids {
		if id == "" || strings.ContainsRune(id, 0) { // PostgreSQL's text cannot hold one
			return status.Error(codes.InvalidArgument, "an account id or payment number is empty or holds a NUL")
		}
	}
	return nil
}

// forCaller passes on a status or "already done", and keeps a database's own text in the log.
func forCaller(err error) error {
	if _, isStatus := status.FromError(err); isStatus || errors.Is(err, idempotency.ErrAlreadyDone) {
		return err
	}
	slog.Error("the database failed", "error", err)
	return status.Error(codes.Unavailable, "the database failed")
}

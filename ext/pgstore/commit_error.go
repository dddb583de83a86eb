package pgstore

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
)

var (
	statusTakenOver = status.New(codes.Aborted, "this attempt lost its lease; retry with the same key")
	statusConflict  = status.New(codes.Aborted, "the transaction conflicted with another; retry with the same key")
	statusInDoubt   = status.New(codes.Unavailable, "the database did not confirm the transaction; retry with the same key")
	statusFailed    = status.New(codes.Internal, "the transaction could not be committed")
)

// commitError shows its status to the caller, and its cause only to the
// handler. gRPC sends the text of a wrapped error, so that has no cause either.
type commitError struct {
	cause  error
	status *status.Status
}

func (e *commitError) Error() string              { return e.status.Message() }
func (e *commitError) Unwrap() error              { return e.cause }
func (e *commitError) GRPCStatus() *status.Status { return e.status }

// misuse is for a failure in this package's own words, which are safe to show.
func misuse(err error) error {
	return &commitError{err, status.Newf(codes.Internal, "%s: %v", statusFailed.Message(), err)}
}

// fromDatabase sorts an error of a statement in the handler's transaction.
func fromDatabase(err error) error {
	switch code := sqlState(err); {
	case err == nil:
		return nil
	case conflicted(err):
		return &commitError{err, statusConflict}
	case errors.Is(err, pgx.ErrTxClosed), errors.Is(err, sql.ErrTxDone), code != "" && !transient(code):
		return &commitError{err, statusFailed}
	}
	return &commitError{err, statusInDoubt}
}

// transient reports whether a SQLSTATE is about the connection or the server,
// and not about the transaction's own work.
func transient(code string) bool {
	const idleTimeout = "25P03"
	switch code[:min(2, len(code))] {
	case "08", "40", "53", "57", "58":
		return true
	}
	return code == idleTimeout || code == lockTimeout
}

// explain gives any failure of a commit its status.
func explain(ctx context.Context, err error) error {
	cause := context.Cause(ctx)
	switch sorted, ok := errors.AsType[*commitError](err); {
	case errors.Is(err, idempotency.ErrLeaseLost):
		return &commitError{err, statusTakenOver}
	case !ok:
		return misuse(err)
	case errors.Is(cause, idempotency.ErrLeaseLost):
		return &commitError{fmt.Errorf("%w: %w", cause, sorted.cause), statusTakenOver}
	case cause != nil: // database/sql reports this as a finished transaction
		return &commitError{sorted.cause, statusInDoubt}
	}
	return err
}

package guard

import (
	"errors"
	"regexp"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/wire"
	pb "github.com/idempotency/idempotency/proto/idempotency/v1"
)

// ErrAlreadyDone is a handler's word that its work was done before. It has no
// status: joined with a failure by errors.Join, it would be the one that gRPC sends.
var ErrAlreadyDone = errors.New("idempotency: already done")

// ErrorMark is a handler's word on what its error means.
type ErrorMark int

// The marks, which the root package's functions of the same names document.
const (
	Keep ErrorMark = iota
	Release
	Undone
	noMark // cancels those inside it
)

type markedError struct {
	error
	mark ErrorMark
}

func (e *markedError) Unwrap() error              { return e.error }
func (e *markedError) GRPCStatus() *status.Status { return wire.StatusOf(e.error) }

// Mark wraps a handler's error without changing its status.
func Mark(err error, mark ErrorMark) error {
	if err == nil {
		return nil
	}
	return &markedError{err, mark}
}

// WithoutMarks is for the error of a job. That the job did nothing says nothing
// of a handler that has run it and returns its error.
func WithoutMarks(err error) error {
	if _, marked := errors.AsType[*markedError](err); marked && !hasKeep(err) {
		return Mark(err, noMark)
	}
	return err
}

// disposition is what the end of a handler does to its key.
type disposition int

const (
	kept        disposition = iota // every retry gets the error
	released                       // a retry runs
	unfinished                     // a retry resumes; only a journal decides this
	alreadyDone                    // the call counts as a success, with no response
	succeeded
)

// errorRules are all that the meaning of a handler's error depends on.
type errorRules struct {
	onError pb.OnError
	// sentWrite is set once the handler has sent another service a call that is
	// not a read. A code then no longer tells that nothing happened.
	sentWrite bool
	mapError  func(error) error // may be nil
}

// byCode returns the rules for a resumable call, to which on_error does not apply.
func byCode(mapError func(error) error) errorRules {
	return errorRules{onError: pb.OnError_ON_ERROR_BY_CODE, mapError: mapError}
}

// classify says what a plain handler's error means. A key is released only if
// err, and every error joined with it, says that nothing happened.
func (r errorRules) classify(err error) disposition {
	switch {
	case err == nil:
		return succeeded
	case isAlreadyDone(err):
		return alreadyDone
	case wire.StatusOf(err).Code() != codes.OK && everyPart(err, r.releases):
		return released
	}
	return kept
}

func (r errorRules) releases(part error) bool {
	if marked, ok := errors.AsType[*markedError](part); ok && marked.mark != noMark {
		return marked.mark != Keep // the outermost mark counts
	}
	return r.onError == pb.OnError_ON_ERROR_RELEASE || r.onError == pb.OnError_ON_ERROR_BY_CODE && !r.sentWrite &&
		!mayFollowWork(wire.StatusOf(part)) && TurnsDown(wire.StatusOf(mapped(part, r.mapError)))
}

// everyPart reports whether test holds for each error that is joined in err, or
// for err itself if it joins none. A mark speaks for all that is inside it, and
// so does a status unless a mark is further in. So Join(Release(a), b) has the two
// parts Release(a) and b, while Release(Join(a, b)) is one part.
// noMark is not a part itself, but passes to each part inside it.
func everyPart(err error, test func(part error) bool) bool {
	cancelled := false
	for link := err; link != nil; link = errors.Unwrap(link) {
		inner, hasMark := errors.AsType[*markedError](link)
		if hasMark && error(inner) == link && inner.mark == noMark { //nolint:errorlint // one link of the chain
			cancelled = true
			continue
		}
		if _, hasStatus := link.(wire.Coded); (hasStatus || wire.Foreign.Status(link) != nil) && (cancelled || !hasMark || error(inner) == link) { //nolint:errorlint // one link of the chain
			break
		}
		if joined, ok := link.(interface{ Unwrap() []error }); ok && len(joined.Unwrap()) > 0 {
			return !slices.ContainsFunc(joined.Unwrap(), func(part error) bool {
				if cancelled {
					part = Mark(part, noMark)
				}
				return !everyPart(part, test)
			})
		}
	}
	return test(err)
}

// markedAs reports whether err's outermost mark is mark.
func markedAs(err error, mark ErrorMark) bool {
	marked, ok := errors.AsType[*markedError](err)
	return ok && marked.mark == mark
}

// hasKeep reports whether any part of err is marked with Keep.
func hasKeep(err error) bool {
	return !everyPart(err, func(part error) bool { return !markedAs(part, Keep) })
}

// isAlreadyDone is errors.Is, except that Keep outranks what is inside it, and
// that one finished item of a joined error does not speak for the rest.
func isAlreadyDone(err error) bool {
	switch link := err.(type) { //nolint:errorlint // one link of the chain at a time
	case nil:
		return false
	case *markedError:
		return link.mark == Release && isAlreadyDone(link.error)
	case interface{ Unwrap() []error }:
		return len(link.Unwrap()) > 0 && !slices.ContainsFunc(link.Unwrap(), func(part error) bool { return !isAlreadyDone(part) })
	}
	return err == ErrAlreadyDone || isAlreadyDone(errors.Unwrap(err)) //nolint:errorlint // likewise
}

// TurnsDown reports whether a status says that its request had no effect.
func TurnsDown(st *status.Status) bool {
	switch st.Code() {
	case codes.InvalidArgument, codes.NotFound, codes.AlreadyExists, codes.PermissionDenied, codes.Unauthenticated,
		codes.FailedPrecondition, codes.OutOfRange, codes.ResourceExhausted, codes.Aborted, codes.Unimplemented:
		return !mayFollowWork(st)
	default:
		return false
	}
}

// transportFailure matches what gRPC and Connect say, under a code that
// would turn a request down, when they cannot deliver the reply to work that is done.
var transportFailure = regexp.MustCompile(`(?i)larger than (configured )?max|grpc: message too large|message exceeds maximum size|` +
	`metadata size exceeds|RST_STREAM|Decompressor is not installed|` +
	`exceeds sendMaxBytes|^(unmarshal message|protocol error|(get )?decompress(or)?|bandwidth exhausted): |^unary response has`)

// mayFollowWork reports whether a status from another service leaves room for an
// effect there, whatever its code: it is a guard's refusal, which speaks of this
// attempt alone, or a kept or unfinished error, or gRPC's own failure to reply.
func mayFollowWork(st *status.Status) bool {
	return wire.ReasonOf(st) != "" || wire.EffectOf(st) != "" || transportFailure.MatchString(st.Message())
}

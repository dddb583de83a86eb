// Package jobs guards queue consumers and background jobs, with the same
// store and promises as gRPC calls.
package jobs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/idempotency/idempotency"
	internal "github.com/idempotency/idempotency/internal/guard"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/record/answer"
	pb "github.com/idempotency/idempotency/proto/idempotency/v1"
)

// Verdict is what a consumer should do with its message.
type Verdict int

// The zero Verdict is the one that loses nothing.
const (
	// Redeliver: the work has not been done, or is still running elsewhere.
	Redeliver Verdict = iota
	// Acknowledge: the work succeeded, now or earlier.
	Acknowledge
	// Reconcile: another delivery cannot help. The work may have taken effect,
	// or the message is at fault. Move it to a dead-letter queue.
	Reconcile
)

func (v Verdict) String() string {
	return map[Verdict]string{Redeliver: "redeliver", Acknowledge: "acknowledge", Reconcile: "reconcile"}[v]
}

// Rules govern one kind of job. The first three have no default, because only
// the consumer knows its queue and its work.
type Rules struct {
	// Name keeps this kind's keys apart from others', as a method's prefix
	// does: up to 64 letters, digits and _-.: characters.
	Name string
	// Retention must outlast the queue's redeliveries, including those by hand.
	Retention time.Duration
	// OnError says which errors let a redelivery run. [idempotency.Release]
	// and [idempotency.Keep] overrule it. A resumable job needs none.
	OnError pb.OnError
	// More may set lease, grace, wait, max_response_bytes, on_abandoned,
	// on_store_down, transactional and resumable. By default a duplicate does not wait.
	More *pb.MethodRules
}

// Kind is one kind of job, whose result is a T. It is safe for concurrent use.
type Kind[T any] struct {
	guard  *internal.Guard
	policy *policy.Policy
}

// New returns a kind of job on guard's store. A T that is a generated protobuf
// message is stored as one, and any other as JSON. T may not be an interface.
func New[T any](guard *idempotency.Guard, rules Rules) (*Kind[T], error) {
	switch {
	case rules.Name == "" || rules.Name[0] == '/':
		return nil, errors.New("jobs: the rules need a Name that does not start with a slash")
	case reflect.TypeFor[T]().Kind() == reflect.Interface:
		return nil, errors.New("jobs: a stored result cannot be read back into an interface")
	case rules.Retention <= 0:
		return nil, errors.New("jobs: the rules need a positive Retention")
	case rules.OnError == pb.OnError_ON_ERROR_UNSPECIFIED && !rules.More.GetResumable():
		return nil, errors.New("jobs: the rules need an OnError")
	}
	if rules.More.GetTransactional() && rules.OnError != pb.OnError_ON_ERROR_RELEASE {
		return nil, errors.New("jobs: a transactional job that fails has done nothing, so its OnError must be ON_ERROR_RELEASE")
	}
	more := cmp.Or(rules.More, new(pb.MethodRules))
	all := &pb.MethodRules{
		Lease: more.Lease, Grace: more.Grace, Wait: more.Wait, MaxResponseBytes: more.MaxResponseBytes,
		OnAbandoned: more.OnAbandoned, OnStoreDown: more.OnStoreDown, Transactional: more.Transactional, Resumable: more.Resumable,
	}
	if !proto.Equal(all, more) {
		return nil, errors.New("jobs: More sets a rule that does not apply to jobs")
	}
	all.Prefix, all.Retention, all.OnError = rules.Name, durationpb.New(rules.Retention), rules.OnError
	all.Wait = cmp.Or(all.Wait, durationpb.New(0))
	k := &Kind[T]{guard: internal.Of(guard)}
	k.policy = policy.Compile(policy.Source{
		Method:         rules.Name,
		Methods:        map[string]policy.MethodSettings{rules.Name: {Rules: all}},
		NoTransactions: k.guard.Policies.NoTransactions,
	})
	if k.policy.Err != nil {
		return nil, fmt.Errorf("jobs: %w", k.policy.Err)
	}
	return k, nil
}

// Message identifies one piece of work.
type Message struct {
	// Scope is whose key this is: a producer, a tenant or a topic.
	Scope string
	// Key is the same on every delivery: 1 to 255 bytes.
	Key string
	// Body, which may be nil, is compared exactly, to catch a key used twice.
	Body []byte
}

// Result is what came of a delivery.
type Result[T any] struct {
	Verdict Verdict
	// Value is the work's result. It is zero for a duplicate whose result is
	// too large, does not survive JSON whole, or no longer fits T.
	Value T
	// Duplicate is set when the work had succeeded before this delivery.
	Duplicate bool
	// Record is the name for package reconcile.
	Record string
	// Err is nil exactly when the Verdict is Acknowledge.
	Err error
}

// Do runs work unless it has run for this message before.
func (k *Kind[T]) Do(ctx context.Context, message Message, work func(context.Context) (T, error)) Result[T] {
	var value T
	request := internal.Request{Policy: k.policy, Job: true, Scope: message.Scope, Key: []string{message.Key}, Body: message.Body, WantsReplay: true}
	done := k.guard.Do(ctx, request, func(ctx context.Context) (_ proto.Message, err error) {
		if value, err = work(ctx); err != nil {
			return nil, err
		}
		return answer.WholeValue(value), nil
	})

	result := Result[T]{Verdict: Acknowledge, Record: done.Record}
	switch {
	case done.Err == k.policy.Duplicate: //nolint:errorlint // errors.Is would match a downstream guard's too
		result.Duplicate = true
	case done.Response != nil:
		result.Value, _ = answer.DecodeValue[T](done.Response)
		result.Duplicate = done.Replayed != nil
	case done.Err == nil:
		result.Value = value
	case done.Kept || !curable[idempotency.ReasonOf(done.Err)]:
		result.Verdict, result.Err = Reconcile, internal.WithoutMarks(done.Err)
	default:
		result.Verdict, result.Err = Redeliver, internal.WithoutMarks(done.Err)
	}
	return result
}

// curable holds the reasons that another delivery can get past. The work's own errors have none.
var curable = map[idempotency.Reason]bool{
	"": true, idempotency.ReasonInProgress: true, idempotency.ReasonResourceBusy: true, idempotency.ReasonStoreUnavailable: true,
}

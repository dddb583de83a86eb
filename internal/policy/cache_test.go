package policy

import (
	"fmt"
	"testing"

	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency/internal/test/testpb"
	"github.com/idempotency/idempotency/internal/wire"
)

const issueToken = "/idempotency.v1.TokenService/IssueToken"

func TestFullMethodTakesTheFormsThatToolsPrint(t *testing.T) {
	for _, name := range []string{issueToken, issueToken[1:], " idempotency.v1.TokenService.IssueToken\n"} {
		if got, err := FullMethod(name); got != issueToken {
			t.Errorf("%q: got %q, %v", name, got, err)
		}
	}
	for _, name := range []string{"", "/", "IssueToken", "/a/b/c", "/a b/c", issueToken + "s"} {
		if got, err := FullMethod(name); err == nil {
			t.Errorf("%q was taken as %q", name, got)
		}
	}
}

func FuzzFullMethod(f *testing.F) {
	f.Add(issueToken)
	f.Add("a.b.C")
	f.Fuzz(func(t *testing.T, name string) {
		method, err := FullMethod(name)
		if err != nil {
			return
		}
		if again, err := FullMethod(method); again != method {
			t.Fatalf("%q became %q, then %q, %v", name, method, again, err)
		}
		var cache Cache
		_, err = cache.Named(method)
		known := err == nil
		if _, kept := cache.byMethod.Load(method); known != (method == issueToken) || known != kept {
			t.Fatalf("%q: known = %t", method, known)
		}
	})
}

// unguardedCall is all that the guard does for a call with no rules and no key.
func unguardedCall(t testing.TB) func() {
	cache, request := &Cache{KeyEntry: wire.KeyEntry}, new(testpb.Request)
	ctx := metadata.NewIncomingContext(t.Context(), metadata.Pairs("x-user-id", "user-1"))
	return func() {
		if p := cache.For(testpb.Shop_Plain_FullMethodName, request); p.Class != GuardedWhenKeyed || p.NeedsKey(ctx, request) {
			t.Fatalf("the call is %s, and needs a key", p.Class)
		}
	}
}

func TestAnUnguardedCallAllocatesNothing(t *testing.T) {
	if allocations := testing.AllocsPerRun(100, unguardedCall(t)); allocations > 0 {
		t.Errorf("%v allocations", allocations)
	}
}

func BenchmarkUnguardedCall(b *testing.B) {
	call := unguardedCall(b)
	for b.Loop() {
		call()
	}
}

func TestNamesPastTheBoundShareACompilationButNotAClass(t *testing.T) {
	var cache Cache
	request := new(testpb.Request)
	for i := range maxUnknown {
		cache.For(fmt.Sprint("/made.Up/Method", i), request)
	}
	for _, test := range []struct {
		method string
		class  Class
	}{{"/grpc.health.v1.Health/Other", Read}, {"/made.Up/Pay", GuardedWhenKeyed}, {"/made.Up/Ship", GuardedWhenKeyed}} {
		p := cache.For(test.method, request)
		if p.Class != test.class || p.Method != test.method || !p.Never && p.Namespace != test.method {
			t.Errorf("%s is %s, as %s in the namespace %s", test.method, p.Class, p.Method, p.Namespace)
		}
	}
	if allocations := testing.AllocsPerRun(10, func() { cache.For("/made.Up/Pay", request) }); allocations > 10 {
		t.Errorf("%v allocations, as if the policy were compiled each time", allocations)
	}
}

# frozen_string_literal: true

require_relative "helper"

class TestBuiltinSchedulerResolver < BuiltinSchedulerTest
  # A network with only loopback, and a private view of the resolver's settings.
  SANDBOX = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c",
             'ip link set lo up && mount --bind "$0" /etc/resolv.conf && exec "$@"'].freeze

  def test_slow_lookups
    with_file("nameserver 127.0.0.1\noptions timeout:30 attempts:1\n") do |settings|
      omit "needs unshare(1), ip(8) and namespaces" unless system(*SANDBOX, settings, "true", err: File::NULL)

      command = [*SANDBOX, settings, "timeout", "-s", "KILL", "25", EnvUtil.rubybin, "#{__dir__}/slow_resolver.rb"]
      lines = IO.popen(command, err: %i[child out]) { |io| io.readlines(chomp: true) }
      expired = RUBY_VERSION >= "4" ? IO::TimeoutError : Errno::ETIMEDOUT
      assert_equal ["timeouts: [Timeout::Error]", "resolv_timeout: [#{expired}, #{expired}]", "beside dead names: true",
                    "shared: [[true, [[81, 50], [82, 1]], 51]]", "lost packets, find: [true, true, true]",
                    "lost packets, connect: [true, true, true]", "askers who leave at once: true",
                    "other work: true", 'beside many dead names: ["127.0.0.1", "127.0.0.1"] true'],
                   lines.grep_v(/: same\z/)
      assert_equal 19, lines.grep(/: same\z/).size
    end
  end
end

# frozen_string_literal: true

require "test/unit"

class TestFiberRactorInterrupt < Test::Unit::TestCase
  def test_take = assert_interruptible("ractor.take")
  def test_select = assert_interruptible("Ractor.select(ractor)")

  private

  # Each interrupt comes while the Ractor is copying its message for the thread.
  def assert_interruptible(wait)
    assert_in_out_err(%w[-W0], <<~RUBY, ["[:interrupted]", "done"], timeout: 60)
      class Slow
        def initialize(flag) = @flag = flag
        def initialize_copy(*) = File.write(@flag, "") && sleep(0.1)
      end
      require "tmpdir"
      Dir.mktmpdir do |directory|
        flag = File.join(directory, "copying")
        ractor = Ractor.new(flag) do |path|
          3.times { Ractor.yield(Slow.new(path)) }
          :done
        end
        p(Array.new(3) do
          thread = Thread.new do
            #{wait}
          rescue Interrupt
            sleep 0.2
            :interrupted
          end
          Thread.pass until File.exist?(flag)
          File.delete(flag)
          thread.raise(Interrupt)
          thread.value
        end.uniq)
        puts ractor.take
      end
    RUBY
  end
end

# frozen_string_literal: true

require "test/unit"

class TestFiberCloseInterrupt < Test::Unit::TestCase
  # The reader leaves its call only after the closer has unwound and used its stack for something else.
  def assert_reader_survives(closing)
    assert_in_out_err([], <<~RUBY, %w[IOError], success: true)
      errors = Array.new(50) do
        reader, writer = IO.pipe
        thread = Thread.new { reader.read(1) rescue $!.class }
        Thread.pass until thread.stop?
        begin
          Thread.handle_interrupt(Interrupt => :on_blocking) do
            Thread.current.raise(Interrupt)
            #{closing}
          end
        rescue Interrupt
          [[1] * 50].each { |list| list.each_slice(2).map { |pair| pair.sort_by { _1.to_s * 100 }.inspect } }
        end
        thread.value.tap { writer.close }
      end
      puts errors.uniq
    RUBY
  end

  def test_close_is_interrupted_while_it_waits_for_a_reader
    assert_reader_survives("reader.close")
  end

  def test_reopen_is_interrupted_while_it_waits_for_a_reader
    assert_reader_survives("reader.reopen($stdin)")
  end
end
